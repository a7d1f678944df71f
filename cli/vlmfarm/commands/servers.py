"""The commands that run a farm's parts."""

import sys
from typing import Annotated

import typer

from vlmfarm.commands.flags import DataDir
from vlmfarm.extras import require_extra

app = typer.Typer()
PANEL = "Running a farm"

Host = Annotated[str, typer.Option("--host", metavar="ADDRESS", help="Any but loopback needs tokens.")]
Port = Annotated[int, typer.Option("--port", min=0, max=65535, metavar="N")]


@app.command(rich_help_panel=PANEL)
def serve(host: Host = "127.0.0.1", port: Port = 8000, data_dir: DataDir = None) -> None:
    """Run the API and one worker, with nothing else to install or start."""
    require_extra("worker")
    from vlmfarm_api.server import run_api
    from vlmfarm_core.settings import load_settings
    from vlmfarm_workers.worker import WorkerNode

    settings = load_settings(data_dir=data_dir)
    if sys.stderr.isatty() and "log_format" not in settings.model_fields_set:
        settings.log_format = "text"
    run_api(settings, host, port, WorkerNode)


@app.command(rich_help_panel=PANEL)
def api(host: Host = "127.0.0.1", port: Port = 8000, data_dir: DataDir = None) -> None:
    """Run the API alone."""
    require_extra("api")
    from vlmfarm_api.server import run_api
    from vlmfarm_core.settings import load_settings

    run_api(load_settings(data_dir=data_dir), host, port)


@app.command(rich_help_panel=PANEL)
def worker(data_dir: DataDir = None) -> None:
    """Run a worker alone."""
    require_extra("worker")
    from vlmfarm_core.settings import load_settings
    from vlmfarm_workers.worker import run_worker

    run_worker(load_settings(data_dir=data_dir))


@app.command(rich_help_panel=PANEL)
def migrate(
    data_dir: DataDir = None,
    new_store: Annotated[
        bool, typer.Option("--new-store", help="Make VLMFARM_STORE_URL the farm's store, in place of a lost one.")
    ] = False,
) -> None:
    """Create the database's tables, or bring them up to date."""
    require_extra("api")
    from vlmfarm_core.settings import load_settings
    from vlmfarm_storage.database import Database
    from vlmfarm_storage.objects import open_store
    from vlmfarm_storage.records.store_identity import record_store

    settings = load_settings(data_dir=data_dir)
    (database := Database(settings.database_url)).migrate()
    print("The database is up to date.")
    if new_store:
        record_store(database, store := open_store(settings.store_url), replace=True)
        print(f"The farm's store is now {store.uri()}. Restart the API and the workers.")
