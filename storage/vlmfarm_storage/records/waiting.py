"""The queued jobs, in the order of their turns: teams take turns, and priority orders the jobs of one team."""

from collections.abc import Callable, Collection
from typing import cast

from sqlalchemy import ColumnElement, Select, and_, case, or_, select, update
from sqlalchemy.orm import Session

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.jobs import Estimate
from vlmfarm_core.settings import Settings
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.messages import Task, TaskMessage, send_on_commit
from vlmfarm_storage.records import attempts, leases, teams
from vlmfarm_storage.records.attempts import Lease
from vlmfarm_storage.tables import JobRow

_GRACE_SECONDS = 2
"""How long a job that has just been sized lets those ahead of it catch up. A slow source delays it no further."""
_SIZING_LEASES = 2
_SOURCE_KIND = case(
    (JobRow.model.startswith("/"), "folder"),
    (JobRow.model.startswith("s3://"), "s3"),
    (JobRow.model.startswith("md_", autoescape=True), "upload"),
    else_="hub",
)


def next_that_fits(database: Database, memory: int, disk: int) -> JobRow | None:
    with database.read() as session:
        return _next_that_fits(session, memory, disk, lock=False)


def claim_next(
    database: Database, settings: Settings, worker: str, memory: int, disk: int, reserve: Callable[[JobRow], bool]
) -> Lease | None:
    """Claims the job whose turn it is, if `reserve` finds room for it. Workers that come at once get different jobs."""
    with database.write() as session:
        job = _next_that_fits(session, memory, disk, lock=True)
        return attempts.claim(session, settings, job.id, worker, memory) if job and reserve(job) else None


def claim_for_sizing(
    database: Database, settings: Settings, job_id: str | None, but_models: Collection[str], but_kinds: Collection[str]
) -> tuple[JobRow, str] | None:
    """That job or else the next without a size, with its kind of source. Nobody else sizes it for a while."""
    is_free = or_(JobRow.lease_ends_at.is_(None), JobRow.lease_ends_at < now())
    unsized = and_(JobRow.status == "queued", JobRow.memory.is_(None), is_free)
    wanted = [unsized, JobRow.model.not_in(but_models), _SOURCE_KIND.not_in(but_kinds)]
    while True:
        with database.read() as session:
            if job_id:
                queries = [select(JobRow).where(JobRow.id == job_id, JobRow.due_at <= now(), *wanted)]
            else:
                queries = [_in_order(team, *wanted) for team in teams.in_turn(session, unsized)]
            rows = (session.execute(query.with_only_columns(JobRow.id, _SOURCE_KIND)).first() for query in queries)
            if (found := next(filter(None, rows), None)) is None:
                return None
        with database.write() as session:
            seconds, message = _SIZING_LEASES * settings.lease_seconds, "Reading the model's config"
            if job := leases.claim(session, JobRow, unsized & (JobRow.id == found[0]), seconds, message=message):
                return job, found[1]


def set_size(database: Database, job_id: str, estimate: Estimate | None) -> None:
    """A job without an estimate fits anywhere: the engine will name what is wrong with its model."""
    size = {"memory": estimate.memory, "disk": estimate.disk} if estimate else {"memory": 0, "disk": 0}
    ready = {"due_at": now(), "lease_ends_at": None, "failures": 0, "message": ""}
    with database.write() as session:
        change = update(JobRow).where(*_awaits_size(job_id)).values(estimate=estimate and estimate.model_dump())
        job = session.scalar(change.values(size | ready).returning(JobRow))
        if job and _has_unsized_ahead(session, job):
            send_on_commit(session, TaskMessage(Task.SIZE, job_id, _GRACE_SECONDS))


def postpone_sizing(database: Database, settings: Settings, job_id: str, outage: VlmfarmError) -> None:
    """With the back-off and the limit of failed attempts."""
    with database.write() as session:
        if job := session.scalar(select(JobRow).where(*_awaits_size(job_id)).with_for_update()):
            attempts.retry_or_fail(session, settings, job, outage)


def _next_that_fits(session: Session, memory: int, disk: int, lock: bool) -> JobRow | None:
    for team in teams.in_turn(session, JobRow.memory <= memory):
        first = _in_order(team, JobRow.memory <= memory, JobRow.disk <= disk)
        first = first.with_for_update(skip_locked=True) if lock else first
        for job, is_fresh in session.execute(first.add_columns(JobRow.due_at > now(-_GRACE_SECONDS))).all():
            if not (is_fresh and _has_unsized_ahead(session, job)):
                return cast(JobRow, job)
    return None


def _awaits_size(job_id: str) -> list[ColumnElement[bool]]:
    return [JobRow.id == job_id, JobRow.status == "queued", JobRow.memory.is_(None)]


def _in_order(team: str, *conditions: ColumnElement[bool]) -> Select[JobRow]:
    due = select(JobRow).where(JobRow.status == "queued", JobRow.due_at <= now(), JobRow.deadline_at > now())
    return due.where(JobRow.team == team, *conditions).order_by(JobRow.priority.desc(), JobRow.id).limit(1)


def _has_unsized_ahead(session: Session, job: JobRow) -> bool:
    is_ahead = or_(JobRow.priority > job.priority, and_(JobRow.priority == job.priority, JobRow.id < job.id))
    return session.scalar(_in_order(job.team, JobRow.memory.is_(None), is_ahead)) is not None
