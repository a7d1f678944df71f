"""Jobs and workers, as the commands show them."""

from textwrap import shorten

import typer
from rich.filesize import decimal
from rich.text import Text

from vlmfarm.client import Client
from vlmfarm.exits import Exit, exit_for
from vlmfarm.terminal.progress import JobProgress
from vlmfarm.terminal.results import print_bundle
from vlmfarm.terminal.text import (
    clock,
    duration,
    err,
    out,
    print_fields,
    print_json,
    print_note,
    print_table,
    printable,
)
from vlmfarm_core.jobs import Job, JobEvent, Placement, StoredUpload, Worker

_STYLES = {"queued": "yellow", "running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "dim"}


def report(client: Client, job: Job, *, wait: bool, as_json: bool) -> None:
    if wait:
        job = attend(client, job)
    (print_json if as_json else print_job)(job)
    if wait:
        finish([job])


def attend(client: Client, job: Job) -> Job:
    """Waits for a job that outlives this command."""
    try:
        return wait_with_progress(client, job)
    except KeyboardInterrupt:
        err.print(f"Stopped waiting. The job is not cancelled; `vlmfarm cancel {job.id}` does that.")
        raise


def wait_with_progress(client: Client, job: Job) -> Job:
    heard = 0
    with JobProgress() as progress:
        for state in client.watch(job):
            for event in client.events(job, after=heard):
                heard = event.id
                if event.kind in ("notice", "requeued"):
                    progress.notice(event.message)
            if state.status in ("queued", "running"):
                stage = state.stage if state.status == "running" and state.stage else state.status
                progress.update(stage, state.progress, state.why_queued or state.message)
        if state.status != "succeeded":
            progress.abandon_stage()
    return state


def finish(jobs: list[Job]) -> None:
    """Says why each job that did not succeed ended, and exits with the code of the first."""
    codes = []
    for job in jobs:
        if job.status == "cancelled":
            print_note("Error", f"Job {job.id} was cancelled.", "bold red")
            codes.append(Exit.CANCELLED)
        elif job.status == "failed" and job.error:
            print_note("Error", f"Job {job.id} failed ({job.error.code}): {job.error.message}", "bold red")
            codes.append(exit_for(job.error.code))
    if codes:
        raise typer.Exit(codes[0])


def print_job(job: Job) -> None:
    running = f", {job.stage or 'starting'}, {job.progress:.0%}" if job.status == "running" else ""
    print_fields(
        [
            ("Job", job.id),
            ("Name", job.name),
            ("Model", job.model),
            ("Team", job.team),
            ("Status", job.status + running),
            ("Held", f"until `vlmfarm release {job.id}`" if job.held else None),
            ("Waiting", job.why_queued),
            ("Attempt", f"{job.attempt}, on {job.worker}" if job.worker else job.attempt or None),
            ("Sent", clock(job.created_at) + (f" by {job.submitted_by}" if job.submitted_by else "")),
            ("Ended", job.finished_at and clock(job.finished_at)),
            ("Error", job.error and f"{job.error.code}: {job.error.message}"),
            *(
                ("Delivery", f"{it.event} to {it.target}: {it.status} {it.detail}".strip())
                for it in job.deliveries or []
            ),
        ]
    )
    print_result(job)


def print_result(job: Job) -> None:
    if job.result and job.result.manifest:
        print_bundle(job.result.manifest, job.result.uri, is_shared=job.result.shared)
        print_fields([("Shared", f"with job {job.result.made_by}, which made it" if job.result.shared else None)])


def print_jobs(jobs: list[Job]) -> None:
    if not jobs:
        err.print("No jobs.")
        return
    print_table(
        ["ID", "STATUS", "RESULT", "SENT", "MODEL", "NAME"],
        (
            [j.id, Text(j.status, _STYLES[j.status]), _outcome(j), clock(j.created_at), j.model, j.name or ""]
            for j in jobs
        ),
    )


def _outcome(job: Job) -> str:
    if job.result:
        return f"{decimal(job.result.size)}, KL {job.result.kl:.3g}{', held' * job.held}"
    if job.status == "running":
        return f"{job.stage or 'starting'} {job.progress:.0%}"
    if job.why_queued:
        return shorten(job.why_queued, 44, placeholder="...")
    return job.error.code if job.error else ""


def print_workers(workers: list[Worker]) -> None:
    if not workers:
        err.print("No live workers.")
        return
    print_table(
        ["ID", "JOBS", "CORES", "MEMORY", "FREE DISK", "CPU"],
        (
            [w.id, f"{len(w.jobs)} of {w.slots}", str(w.cores), decimal(w.memory), decimal(w.disk), w.cpu]
            for w in workers
        ),
    )


def print_uploads(uploads: list[StoredUpload]) -> None:
    if not uploads:
        err.print("No uploads.")
        return
    print_table(
        ["ID", "SIZE", "LAST USED", "OWNERS", "NAME"],
        ([u.id, decimal(u.size or 0), clock(u.used_at), ", ".join(u.owners), u.name or ""] for u in uploads),
    )


def print_event(event: JobEvent) -> None:
    label = event.stage if event.kind == "progress" and event.stage else event.kind
    out.print(f"{clock(event.time)} {event.progress:4.0%} {label:<9} {printable(event.message)}".rstrip())


def print_estimate(model: str, placement: Placement) -> None:
    print_fields(
        [
            ("Model", model),
            ("Memory", decimal(placement.memory)),
            ("Disk", decimal(placement.disk)),
            ("Time", f"about {duration(placement.seconds)} on {placement.cores} cores"),
            ("Workers", "a live one has the room" if placement.fits else placement.waiting),
            ("Error", placement.error and f"the job would fail: {placement.error.message}"),
        ]
    )
