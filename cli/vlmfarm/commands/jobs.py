"""The commands that look at a farm's jobs, change them and fetch their bundles."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vlmfarm.commands.flags import JobId, Json, Url, Wait

app = typer.Typer()
PANEL = "With a farm"


@app.command(rich_help_panel=PANEL)
def jobs(
    status: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None,
        typer.Option("--status", metavar="STATUS", help="queued, running, succeeded, failed or cancelled."),
    ] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", metavar="MODEL", help="Only this model's.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only those of this name.")] = None,
    submitted_by: Annotated[str | None, typer.Option(metavar="TOKEN_NAME", help="Only this token's.")] = None,
    team: Annotated[str | None, typer.Option("--team", metavar="TEAM", help="Only this team's.")] = None,
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="Part of a name or a model.")] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many to list.")] = 50,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """List jobs, newest first."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import print_jobs
    from vlmfarm.terminal.text import print_json

    filters = {"model": model, "name": name, "submitted_by": submitted_by, "team": team, "search": search}
    with Client(url) as client:
        (print_json if as_json else print_jobs)(list(client.jobs(status=status, limit=limit, **filters)))


@app.command(rich_help_panel=PANEL)
def models(
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only this name's versions.")] = None,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="Only the entries after this one.")] = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """List the published models, oldest first."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.results import print_models
    from vlmfarm.terminal.text import print_json

    with Client(url) as client:
        (print_json if as_json else print_models)(list(client.models(after=after, name=name)))


@app.command(rich_help_panel=PANEL)
def show(job_id: JobId, wait: Wait = False, as_json: Json = False, url: Url = None) -> None:
    """Show a job's state and result."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import report

    with Client(url) as client:
        report(client, client.job(job_id), wait=wait, as_json=as_json)


@app.command(rich_help_panel=PANEL)
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    events: Annotated[bool, typer.Option("--events", help="Only the job's events.")] = False,
    engine: Annotated[bool, typer.Option("--engine", help="Only the engine's output.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the events, as a JSON object to a line.")] = False,
    url: Url = None,
) -> None:
    """Print what happened to a job, and then what its engine wrote."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import finish, print_event
    from vlmfarm.terminal.text import print_json, printable

    with Client(url) as client:
        if as_json or events or not engine:
            for event in client.events(job_id, follow=follow):
                print_json(event, one_line=True) if as_json else print_event(event)
        if not as_json and (engine or not events):
            for text in client.logs(job_id, follow=follow):
                print(printable(text), end="", flush=True)
        if follow:
            finish([client.job(job_id)])


@app.command(rich_help_panel=PANEL)
def cancel(job_id: JobId, as_json: Json = False, url: Url = None) -> None:
    """Cancel a queued or running job."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import report

    with Client(url) as client:
        report(client, client.cancel(job_id), wait=False, as_json=as_json)


@app.command(rich_help_panel=PANEL)
def retry(job_id: JobId, wait: Wait = False, as_json: Json = False, url: Url = None) -> None:
    """Queue a failed or cancelled job again."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import report

    with Client(url) as client:
        report(client, client.retry(job_id), wait=wait, as_json=as_json)


@app.command(rich_help_panel=PANEL)
def release(job_id: JobId, as_json: Json = False, url: Url = None) -> None:
    """Publish a held result in the feed and the registries."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import report

    with Client(url) as client:
        report(client, client.release(job_id), wait=False, as_json=as_json)


@app.command(rich_help_panel=PANEL)
def pull(
    job_id: JobId,
    out_dir: Annotated[Path, typer.Argument(metavar="OUT_DIR", file_okay=False, help="The files go directly in it.")],
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that are not this bundle's.")] = False,
    connections: Annotated[int, typer.Option(min=1, max=64, metavar="N", help="Parts to fetch at once.")] = 8,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Download a job's bundle and check it. Run it again to resume."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.progress import download_bar
    from vlmfarm.terminal.results import print_bundle
    from vlmfarm.terminal.text import print_json

    with Client(url) as client, download_bar() as on_bytes:
        manifest = client.pull(job_id, out_dir, force=force, connections=connections, on_bytes=on_bytes)
    if as_json:
        print_json(manifest)
    else:
        print_bundle(manifest, str(out_dir.absolute()))


@app.command(rich_help_panel=PANEL)
def delete(target: Annotated[str, typer.Argument(metavar="ID")], url: Url = None) -> None:
    """Remove a job and its bundle, or an upload, from the farm."""
    from vlmfarm.client import Client

    with Client(url) as client:
        (client.delete_upload if "_" in target else client.delete)(target.strip())


@app.command(rich_help_panel=PANEL)
def uploads(as_json: Json = False, url: Url = None) -> None:
    """List the uploaded sample sets and checkpoints."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import print_uploads
    from vlmfarm.terminal.text import print_json

    with Client(url) as client:
        (print_json if as_json else print_uploads)(client.uploads())


@app.command(rich_help_panel=PANEL)
def workers(as_json: Json = False, url: Url = None) -> None:
    """List the live workers."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import print_workers
    from vlmfarm.terminal.text import print_json

    with Client(url) as client:
        (print_json if as_json else print_workers)(client.workers())
