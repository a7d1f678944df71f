"""`token`: run by the operator, with the farm's own settings. It talks to the database, not to the API."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vlmfarm.commands.flags import DataDir, Json
from vlmfarm.commands.servers import PANEL
from vlmfarm.extras import require_extra

if TYPE_CHECKING:
    from vlmfarm_storage.database import Database

app = typer.Typer()
token = typer.Typer(no_args_is_help=True, help="Create, list and revoke API tokens.")
app.add_typer(token, name="token", rich_help_panel=PANEL)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Jobs record it as their sender.")]


@token.command()
def create(
    name: Name,
    scope: Annotated[
        Literal["read", "submit", "admin"],
        typer.Option("--scope", metavar="SCOPE", help="read, submit or admin. Each includes the one before."),
    ] = "submit",
    data_dir: DataDir = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    database = _open_database(data_dir)
    from vlmfarm_storage.records.tokens import create_token

    print(create_token(database, name, scope))


@token.command("list")
def list_(as_json: Json = False, data_dir: DataDir = None) -> None:
    """List the tokens' names and scopes."""
    database = _open_database(data_dir)
    from vlmfarm.terminal.text import clock, print_json, print_table
    from vlmfarm_storage.records.tokens import list_tokens

    tokens = list_tokens(database)
    if as_json:
        print_json(tokens)
    else:
        rows = ([t.name, t.scope, clock(t.created_at), clock(t.revoked_at) if t.revoked_at else ""] for t in tokens)
        print_table(["NAME", "SCOPE", "CREATED", "REVOKED"], rows)


@token.command()
def revoke(name: Name, data_dir: DataDir = None) -> None:
    """Make a token useless."""
    database = _open_database(data_dir)
    from vlmfarm_storage.records.tokens import revoke_token

    revoke_token(database, name)


def _open_database(data_dir: Path | None) -> "Database":
    require_extra("api")
    from vlmfarm_core.settings import load_settings
    from vlmfarm_storage.database import Database

    database = Database(load_settings(data_dir=data_dir).database_url)
    if database.file:
        database.migrate()  # as `serve` does, so that a token can come before the first start
    database.check()
    return database
