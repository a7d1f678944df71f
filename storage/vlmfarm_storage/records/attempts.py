"""What workers do to jobs. Every write names its attempt, so a worker that lost its lease can change nothing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, and_, func, select
from sqlalchemy.orm import Session

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import Manifest
from vlmfarm_core.progress import Notice, Progress
from vlmfarm_core.settings import Settings
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.layout import bundle_prefix
from vlmfarm_storage.records import counters, leases, sweeps, teams, transitions
from vlmfarm_storage.tables import AttemptRow, JobRow, LogRow, ResultRow, WorkerRow

_RETRIED = {
    ErrorCode.WORKER_LOST,
    ErrorCode.ENGINE_CRASHED,
    ErrorCode.STORAGE_UNAVAILABLE,
    ErrorCode.DISK_FULL,
    ErrorCode.OUT_OF_MEMORY,
}
_LATE_SWEEP_LEASES = 10


@dataclass(frozen=True)
class Lease:
    job_id: str
    attempt: int
    spec: dict[str, Any]
    team: str
    expected_seconds: float


def claim(session: Session, settings: Settings, job_id: str, worker: str, memory: int) -> Lease | None:
    """Takes a queued job that needs at most `memory`. Of all who try at once, one gets it."""
    job = leases.claim(
        session,
        JobRow,
        and_(JobRow.id == job_id, JobRow.status == "queued", JobRow.memory <= memory),
        settings.lease_seconds,
        status="running",
        attempt=JobRow.attempt + 1,
        worker=worker,
        message="",
        started_at=func.coalesce(JobRow.started_at, now()),
    )
    if job is None:
        return None
    session.add(AttemptRow(job_id=job.id, number=job.attempt, worker=worker))
    transitions.add_event(session, job, "started", f"on {worker}")
    teams.record_turn(session, job.team)
    return Lease(job.id, job.attempt, job.spec, job.team, job.estimate["seconds"] if job.estimate else 0)


def heartbeat(
    database: Database, settings: Settings, lease: Lease, events: Sequence[Progress | Notice] = (), log: str = ""
) -> None:
    with _holding(database, lease) as (session, job):
        job.lease_ends_at = now(settings.lease_seconds)
        for event in events:
            if isinstance(event, Progress):
                job.stage, job.progress, job.message = event.stage, event.progress, transitions.storable(event.message)
            transitions.add_event(session, job, event.kind, event.message)
        if log:
            session.add(LogRow(job_id=job.id, text=transitions.storable(log)))


def publish(database: Database, lease: Lease, manifest_text: str, uri: str, fingerprint: str | None) -> None:
    """Records the bundle that the attempt has put under its own prefix."""
    manifest = Manifest.model_validate_json(manifest_text)
    with _holding(database, lease) as (session, job):
        result = ResultRow(
            id=job.id,
            team=job.team,
            fingerprint=fingerprint,
            prefix=bundle_prefix(job.id, job.attempt),
            uri=uri,
            size=manifest.size,
            kl=manifest.quality.kl,
            top1=manifest.quality.top1,
            manifest=manifest_text,
        )
        session.add(result)
        session.flush()
        transitions.succeed(session, job, result)
        counters.add_timings(session, manifest.timings)


def share(database: Database, lease: Lease, result_id: str) -> bool:
    """Ends the job with an earlier result, unless that has just been deleted."""
    with _holding(database, lease) as (session, job):
        if result := session.get(ResultRow, result_id, with_for_update=True):
            transitions.add_event(session, job, "notice", f"Shares the result of job {result.id}.")
            transitions.succeed(session, job, result)
        return result is not None


def hand_back(database: Database, lease: Lease) -> None:
    with _holding(database, lease) as (session, job):
        transitions.requeue(session, job, "handed_back", f"{job.worker} is shutting down.")


def fail(database: Database, settings: Settings, lease: Lease, error: VlmfarmError, more_memory: int) -> None:
    """`more_memory` is what the next attempt must have, if this one ran out."""
    with _holding(database, lease) as (session, job):
        if error.code == ErrorCode.OUT_OF_MEMORY:
            roomier = select(WorkerRow.id).where(WorkerRow.memory >= more_memory, WorkerRow.lease_ends_at > now())
            if not session.scalar(roomier.limit(1)):
                transitions.fail(session, job, error.code, f"{error.message} No live worker has more room.")
                return
            job.memory = more_memory
        retry_or_fail(session, settings, job, error)


def disown(database: Database, lease: Lease) -> None:
    """For a worker that has lost its lease and stopped writing."""
    with database.write() as session:
        sweeps.schedule_leftovers(session, lease.job_id, lease.attempt, now())


def expire_leases(database: Database, settings: Settings, dead_worker: str | None = None) -> None:
    """Takes back the jobs whose leases have run out or, without waiting for that, those of a dead worker."""
    lost = JobRow.worker == dead_worker if dead_worker else JobRow.lease_ends_at < now()
    for session, job in each_job(database, JobRow.status == "running", lost):
        error = VlmfarmError(ErrorCode.WORKER_LOST, f"The worker {job.worker} stopped answering.")
        if not dead_worker:  # it may be only frozen, write some more, and die before it can say so
            sweeps.schedule_leftovers(session, job.id, job.attempt, now(_LATE_SWEEP_LEASES * settings.lease_seconds))
        retry_or_fail(session, settings, job, error)


def expire_deadlines(database: Database) -> None:
    for session, job in each_job(database, JobRow.status.in_(("queued", "running")), JobRow.deadline_at < now()):
        message = f"The job was still {job.status} at its deadline, {job.deadline_at:%Y-%m-%d %H:%M:%S} UTC."
        transitions.revoke_lease(session, job)
        transitions.fail(session, job, ErrorCode.DEADLINE_EXCEEDED, message)


def retry_or_fail(session: Session, settings: Settings, job: JobRow, error: VlmfarmError) -> None:
    job.failures += 1
    if error.code not in _RETRIED:
        transitions.fail(session, job, error.code, error.message)
    elif job.failures >= settings.max_attempts:
        transitions.fail(session, job, error.code, f"{error.message} That was the last of {job.failures} attempts.")
    else:
        delay = leases.back_off(settings, job.failures, error.wait_seconds)
        cause = f"{error.code}: {error.message}"
        transitions.requeue(session, job, error.code, f"{cause} Next try in {delay:g} s.", delay)
        job.message = transitions.short_and_storable(cause)


def _holding(database: Database, lease: Lease) -> AbstractContextManager[tuple[Session, JobRow]]:
    return leases.holding(database, JobRow, lease.job_id, lease.attempt)


def each_job(database: Database, *conditions: ColumnElement[bool]) -> Iterator[tuple[Session, JobRow]]:
    """Locks each in a transaction of its own, and passes over those that another reconciler has."""
    with database.read() as session:
        job_ids = session.scalars(select(JobRow.id).where(*conditions)).all()
    for job_id in job_ids:
        with database.write() as session:
            still = select(JobRow).where(JobRow.id == job_id, *conditions)
            if job := session.scalar(still.with_for_update(skip_locked=True)):
                yield session, job
