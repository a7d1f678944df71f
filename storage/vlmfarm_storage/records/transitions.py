"""What happens when a job leaves a worker or ends. The caller holds the lock on the job's row."""

import logging

from sqlalchemy import update
from sqlalchemy.orm import Session

from vlmfarm_core.errors import ErrorCode
from vlmfarm_core.jobs import EventKind, JobError, Status
from vlmfarm_core.redaction import redact
from vlmfarm_core.registries import PublishedModel
from vlmfarm_storage.clock import now
from vlmfarm_storage.layout import bundle_prefix, progress_prefix
from vlmfarm_storage.messages import Task, TaskMessage, send_on_commit
from vlmfarm_storage.records import counters, deliveries, models, sweeps
from vlmfarm_storage.tables import AttemptRow, EventRow, JobRow, ResultRow

log = logging.getLogger(__name__)
_LONGEST_MESSAGE = 4000


def storable(text: str) -> str:
    return redact(text).replace("\0", "")  # PostgreSQL's text cannot hold it


def short_and_storable(message: str) -> str:
    return storable(message)[:_LONGEST_MESSAGE]


def add_event(session: Session, job: JobRow, kind: EventKind, message: str = "") -> None:
    message = short_and_storable(message)
    session.add(
        EventRow(job_id=job.id, kind=kind, attempt=job.attempt, stage=job.stage, progress=job.progress, message=message)
    )
    if kind != "progress":
        log.info("%s", f"{kind}: {message}" if message else kind, extra={"job_id": job.id, "attempt": job.attempt})


def requeue(session: Session, job: JobRow, outcome: str, message: str, delay: float = 0) -> None:
    _close_attempt(session, job, outcome)
    job.status, job.stage, job.progress, job.message, job.worker = "queued", None, 0, "", None
    job.due_at, job.lease_ends_at = now(delay), None
    add_event(session, job, "requeued", message)
    send_on_commit(session, TaskMessage(Task.SIZE, job.id, delay))


def succeed(session: Session, job: JobRow, result: ResultRow) -> None:
    job.result_id, job.stage, job.progress = result.id, "publish", 1
    _close_attempt(session, job, "succeeded", keep_files=result.prefix == bundle_prefix(job.id, job.attempt))
    job.held = bool(job.spec.get("hold"))
    _end(session, job, "succeeded", result.uri, None if job.held else models.add_to_feed(session, job, result))


def release(session: Session, job: JobRow, message: str) -> None:
    job.held = False
    add_event(session, job, "notice", message)
    deliveries.enqueue(session, job, models.add_to_feed(session, job, session.get_one(ResultRow, job.result_id)))


def fail(session: Session, job: JobRow, code: ErrorCode, message: str) -> None:
    job.error = JobError(code=code, message=short_and_storable(message)).model_dump(mode="json")
    _close_attempt(session, job, code)
    counters.add(session, counters.JOB_FAILURES, code)
    _end(session, job, "failed", message)


def cancel(session: Session, job: JobRow, message: str) -> None:
    revoke_lease(session, job)
    _close_attempt(session, job, "cancelled")
    _end(session, job, "cancelled", message)


def revoke_lease(session: Session, job: JobRow) -> None:
    """The worker goes on writing until its next heartbeat, so its files are swept once more after that."""
    if job.status == "running" and job.lease_ends_at:
        sweeps.schedule_leftovers(session, job.id, job.attempt, job.lease_ends_at)


def _close_attempt(session: Session, job: JobRow, outcome: str, keep_files: bool = False) -> None:
    if job.status != "running":
        return
    attempt = update(AttemptRow).filter_by(job_id=job.id, number=job.attempt)
    session.execute(attempt.values(outcome=outcome, ended_at=now()))
    counters.add(session, counters.ATTEMPTS, outcome)
    job.lease_ends_at = None
    if not keep_files:
        sweeps.schedule(session, job.id, bundle_prefix(job.id, job.attempt))


def _end(session: Session, job: JobRow, status: Status, message: str, model: PublishedModel | None = None) -> None:
    """Every job ends here, in the transaction that decides how."""
    assert status != "running"
    job.status, job.message, job.finished_at = status, "", now()
    if job.attempt:
        sweeps.schedule(session, job.id, progress_prefix(job.id))
    add_event(session, job, status, message)
    deliveries.enqueue(session, job, model)
