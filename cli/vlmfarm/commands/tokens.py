"""`token` and `team`: run by the operator, with the farm's own settings. They talk to the database, not to the API."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from vlmfarm.commands.flags import DataDir, Json
from vlmfarm.commands.servers import PANEL
from vlmfarm.extras import require_extra

if TYPE_CHECKING:
    from vlmfarm_core.jobs import TeamUsage
    from vlmfarm_storage.database import Database

app = typer.Typer()
token = typer.Typer(no_args_is_help=True, help="Create, list and revoke API tokens.")
app.add_typer(token, name="token", rich_help_panel=PANEL)
team = typer.Typer(no_args_is_help=True, help="List teams, and set their quotas.")
app.add_typer(team, name="team", rich_help_panel=PANEL)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Jobs record it as their sender.")]


@token.command()
def create(
    name: Name,
    scope: Annotated[
        Literal["read", "submit", "admin"],
        typer.Option("--scope", metavar="SCOPE", help="read, submit or admin. Each includes the one before."),
    ] = "submit",
    of_team: Annotated[
        str | None, typer.Option("--team", metavar="TEAM", help="It sees only this team's jobs, bundles and uploads.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    if of_team == "":  # An unset shell variable must not make a token that sees every team.
        raise typer.BadParameter("it is empty.", param_hint="--team")
    database = _open_database(data_dir)
    from vlmfarm_storage.records.tokens import create_token

    print(create_token(database, name, scope, of_team or ""))


@token.command("list")
def list_(as_json: Json = False, data_dir: DataDir = None) -> None:
    """List the tokens' names, scopes and teams."""
    database = _open_database(data_dir)
    from vlmfarm.terminal.text import clock, print_json, print_table
    from vlmfarm_storage.records.tokens import list_tokens

    tokens = list_tokens(database)
    if as_json:
        print_json(tokens)
    else:
        print_table(
            ["NAME", "SCOPE", "TEAM", "CREATED", "REVOKED"],
            (
                [t.name, t.scope, t.team or "", clock(t.created_at), clock(t.revoked_at) if t.revoked_at else ""]
                for t in tokens
            ),
        )


@token.command()
def revoke(name: Name, data_dir: DataDir = None) -> None:
    """Make a token useless."""
    database = _open_database(data_dir)
    from vlmfarm_storage.records.tokens import revoke_token

    revoke_token(database, name)


@team.command("list")
def list_teams(as_json: Json = False, data_dir: DataDir = None) -> None:
    """List what each team uses, and its quotas."""
    database = _open_database(data_dir)
    from rich.filesize import decimal

    from vlmfarm.terminal.text import print_json, print_table
    from vlmfarm_storage.records import teams

    def row(it: TeamUsage) -> list[str]:
        jobs = "" if it.max_queued_jobs is None else f" of {it.max_queued_jobs}"
        size = "" if it.max_stored_bytes is None else f" of {decimal(it.max_stored_bytes)}"
        return [it.name, f"{it.queued_jobs}{jobs}", decimal(it.stored_bytes) + size]

    if as_json:
        print_json(teams.list_teams(database))
    else:
        print_table(["TEAM", "QUEUED JOBS", "STORED"], map(row, teams.list_teams(database)))


@team.command("set")
def set_quotas(
    name: Annotated[str, typer.Argument(metavar="TEAM")],
    max_queued_jobs: Annotated[str | None, typer.Option(metavar="N", help="A number, or none.")] = None,
    max_stored_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of bundles and uploads, such as 500GB, or none.")
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Set a team's quotas. One that is left out stays as it is."""
    from pydantic import ValidationError

    from vlmfarm.options import explain
    from vlmfarm_core.jobs import Quotas

    given = {"max_queued_jobs": max_queued_jobs, "max_stored_bytes": max_stored_bytes}
    if not (given := {field: None if text == "none" else text for field, text in given.items() if text is not None}):
        raise typer.BadParameter("give --max-queued-jobs or --max-stored-bytes.")
    try:
        quotas = Quotas.model_validate(given)
    except ValidationError as error:
        raise typer.BadParameter(explain(error)) from None
    database = _open_database(data_dir)
    from vlmfarm_storage.records import teams

    teams.set_quotas(database, name, **quotas.model_dump(exclude_unset=True))


def _open_database(data_dir: Path | None) -> Database:
    require_extra("api")
    from vlmfarm_core.settings import load_settings
    from vlmfarm_storage.database import Database

    database = Database(load_settings(data_dir=data_dir).database_url)
    if database.file:
        database.migrate()  # as `serve` does, so that a token can come before the first start
    database.check()
    return database
