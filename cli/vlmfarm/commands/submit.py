"""`submit` and `rerun`: one job from flags or from an old job, or a batch from a file."""

from pathlib import Path
from typing import Annotated, Any

import typer

from vlmfarm.commands.flags import JobId, Json, Url, Wait, with_spec_flags
from vlmfarm.commands.jobs import PANEL
from vlmfarm.exits import exit_for
from vlmfarm_core.errors import VlmfarmError

app = typer.Typer()

Name = Annotated[str | None, typer.Option("--name", metavar="NAME", help="A name for the job.")]
Parent = Annotated[str | None, typer.Option(metavar="URI", help="The model's entry in a registry.")]
Key = Annotated[str | None, typer.Option(metavar="KEY", help="The same command with the same key gives the same job.")]
UploadModel = Annotated[
    bool, typer.Option("--upload-model", help="Send a local checkpoint or adapter. Run it again to resume.")
]


@app.command(rich_help_panel=PANEL)
@with_spec_flags
def submit(
    options: dict[str, Any],
    source: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A hub id, or a folder or s3:// prefix that the farm may read."),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option("--file", "-f", metavar="YAML", exists=True, dir_okay=False, help="Send every job in this file."),
    ] = None,
    wait: Wait = False,
    name: Name = None,
    parent: Parent = None,
    priority: Annotated[int | None, typer.Option(metavar="N", help="-100 to 100. Higher runs first.")] = None,
    hold: Annotated[bool, typer.Option("--hold", help="Publish nothing until `vlmfarm release`.")] = False,
    deadline_seconds: Annotated[int | None, typer.Option(metavar="N", help="Fail unless done by then.")] = None,
    metadata: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeat it for several.")] = None,
    idempotency_key: Key = None,
    in_place: Annotated[
        bool, typer.Option("--no-upload", help="Let the farm read a local --dataset under its source roots.")
    ] = False,
    upload_model: UploadModel = False,
    estimate: Annotated[bool, typer.Option("--estimate", help="Show what it would take, and queue nothing.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Queue a job on a farm, and print its id."""
    from vlmfarm.batch import read_batch
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import attend, finish, print_estimate, print_result
    from vlmfarm.terminal.progress import upload_progress
    from vlmfarm.terminal.results import print_comparison
    from vlmfarm.terminal.text import print_error, print_json

    models = [model for model in (source, options.get("model")) if model is not None]
    if len(models) > 1 or not (models or file):
        raise typer.BadParameter("give one MODEL, or --file.")
    options |= {"model": next(iter(models), None), "name": name, "parent": parent, "priority": priority}
    options |= {"deadline_seconds": deadline_seconds, "metadata": _pairs(metadata) if metadata else None}
    options["hold"] = hold or None
    if estimate and upload_model:
        raise typer.BadParameter("--estimate sends nothing, so it cannot be used with --upload-model.")
    bodies = read_batch(file, options) if file else [options]

    with Client(url) as client:
        if estimate:
            placements = [client.estimate(**body, upload=not in_place) for body in bodies]
            if as_json:
                print_json(placements if file else placements[0])
            else:
                for body, placement in zip(bodies, placements, strict=True):
                    print_estimate(body["model"], placement)
            return

        jobs, refusal, sending = [], None, upload_model and upload_progress()
        for number, body in enumerate(bodies, 1):
            key = f"{idempotency_key}-{number}" if file and idempotency_key else idempotency_key
            try:
                jobs.append(client.submit(**body, idempotency_key=key, upload=not in_place, upload_model=sending))
            except VlmfarmError as error:
                if not file:
                    raise
                refusal = error
                message = f"{file}, job {number}: {error} It and those after it were not queued."
                print_error(error.code, message, as_json)
                break
            if not as_json:
                print(jobs[-1].id, flush=True)
        if wait and not refusal:
            for index, job in enumerate(jobs):
                jobs[index] = attend(client, job)
            if not as_json:
                print_comparison(jobs) if file else print_result(jobs[0])
    if as_json:
        print_json(jobs if file else jobs[0])
    if refusal:
        raise typer.Exit(exit_for(refusal.code))
    if wait:
        finish(jobs)


@app.command(rich_help_panel=PANEL)
@with_spec_flags
def rerun(
    options: dict[str, Any],
    job_id: JobId,
    source: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="By default, the old job's model as it is now.")
    ] = None,
    wait: Wait = False,
    name: Name = None,
    parent: Parent = None,
    idempotency_key: Key = None,
    upload_model: UploadModel = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Queue a new job with an old job's options, on new weights, and print its id."""
    from vlmfarm.client import Client
    from vlmfarm.terminal.jobs import attend, finish, print_result
    from vlmfarm.terminal.progress import upload_progress
    from vlmfarm.terminal.text import print_json

    if source and "model" in options:
        raise typer.BadParameter("give one MODEL.")
    options = {"model": source, "name": name, "parent": parent, "idempotency_key": idempotency_key} | options
    with Client(url) as client:
        job = client.rerun(job_id, **options, upload_model=upload_model and upload_progress())
        if not as_json:
            print(job.id, flush=True)
        if wait:
            job = attend(client, job)
    (print_json if as_json else print_result)(job)
    finish([job])


def _pairs(items: list[str]) -> dict[str, str]:
    if wrong := [item for item in items if "=" not in item]:
        raise typer.BadParameter(f"{wrong[0]!r} is not KEY=VALUE.", param_hint="--metadata")
    return dict(item.split("=", 1) for item in items)
