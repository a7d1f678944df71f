"""Jobs, their events, logs and results, as the API shows them."""

from collections.abc import Collection
from typing import get_args

from sqlalchemy import func, or_, select
from sqlalchemy.orm import Session, defer

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Job, JobEvent, JobPage, JobResult, Page, QueueSummary, Status
from vlmfarm_core.manifest import Manifest, StageTimings
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.records import deliveries
from vlmfarm_storage.records.queue_places import Place, places_of
from vlmfarm_storage.tables import EventRow, JobRow, LogRow, ResultRow

_COLUMNS_SHOWN = [name for name in Job.model_fields if name in JobRow.__table__.columns]
_LOG_CHUNKS_AT_ONCE = 10_000


def find_job(session: Session, job_id: str, lock: bool = False) -> JobRow:
    if job_id.isalnum() and (job := session.get(JobRow, job_id, with_for_update=lock or None)):
        return job
    raise VlmfarmError(ErrorCode.NOT_FOUND, f"There is no job {job_id!r}.")


def describe(session: Session, job: JobRow) -> Job:
    result = session.get(ResultRow, job.result_id) if job.result_id else None
    shown = _job(job, result, places_of(session, [job]).get(job.id), with_manifest=True)
    shown.deliveries = deliveries.of_job(session, job.id)
    return shown


def get_job(database: Database, job_id: str) -> Job:
    with database.read() as session:
        return describe(session, find_job(session, job_id))


def list_jobs(
    database: Database,
    after: str | None,
    limit: int,
    before: str | None = None,
    search: str | None = None,
    **filters: str | None,
) -> JobPage:
    """Newest first. `search` is part of a name or a model, or a whole id."""
    wanted = [getattr(JobRow, name) == value for name, value in filters.items() if value is not None]
    if search := (search or "").strip():
        parts = (column.icontains(search, autoescape=True) for column in (JobRow.name, JobRow.model))
        wanted.append(or_(*parts, JobRow.id == search))
    query = select(JobRow, ResultRow).outerjoin(ResultRow).options(defer(ResultRow.manifest)).where(*wanted)
    with database.read() as session:
        if before:  # Too near the top for a whole page, it gives the first.
            newer = select(JobRow.id).where(*wanted, JobRow.id > before).order_by(JobRow.id)
            after = session.scalar(newer.offset(limit).limit(1))
        if after:
            query = query.where(JobRow.id < after)
        rows = session.execute(query.order_by(JobRow.id.desc()).limit(limit + 1)).all()
        places = places_of(session, (job for job, _ in rows))
    jobs = [_job(job, result, places.get(job.id), with_manifest=False) for job, result in rows[:limit]]
    previous = (jobs[0].id if jobs else after) if after else None
    return JobPage(items=jobs, next=jobs[-1].id if len(rows) > limit else None, previous=previous)


def list_events(database: Database, job_id: str, after: int, limit: int) -> Page[JobEvent]:
    with database.read() as session:
        find_job(session, job_id)
    events = events_after(database, job_id, after, limit + 1)
    return Page[JobEvent](items=events[:limit], next=str(events[limit - 1].id) if len(events) > limit else None)


def events_after(database: Database, job_id: str, after: int, limit: int) -> list[JobEvent]:
    """Events have no team, so find the job first."""
    later = select(EventRow).where(EventRow.job_id == job_id, EventRow.id > after).order_by(EventRow.id)
    with database.read() as session:
        return [JobEvent.model_validate(row, from_attributes=True) for row in session.scalars(later.limit(limit))]


def latest_events(database: Database, job_ids: Collection[str]) -> dict[str, tuple[Status, int]]:
    """Each job's status, and the id of its last event."""
    last = select(func.max(EventRow.id)).where(EventRow.job_id == JobRow.id).scalar_subquery()
    with database.read() as session:
        rows = session.execute(select(JobRow.id, JobRow.status, last).where(JobRow.id.in_(job_ids)))
        return {job_id: (status, event_id or 0) for job_id, status, event_id in rows}


def read_log(database: Database, job_id: str, after: int) -> tuple[str, int]:
    """The text past a cursor, and the cursor past that."""
    with database.read() as session:
        find_job(session, job_id)
        later = select(LogRow).where(LogRow.job_id == job_id, LogRow.id > after)
        chunks = session.scalars(later.order_by(LogRow.id).limit(_LOG_CHUNKS_AT_ONCE)).all()
    return "".join(chunk.text for chunk in chunks), chunks[-1].id if chunks else after


def get_result(database: Database, job_id: str) -> ResultRow:
    with database.read() as session:
        job = find_job(session, job_id)
        if job.result_id and (result := session.get(ResultRow, job.result_id)):
            return result
    raise VlmfarmError(ErrorCode.CONFLICT, f"The job has no bundle: its status is {job.status}.")


def latest_result(database: Database, fingerprint: str, team: str) -> ResultRow | None:
    """Teams share no result, since it tells of the job that made it."""
    with database.read() as session:
        alike = select(ResultRow).filter_by(fingerprint=fingerprint, team=team)
        return session.scalar(alike.order_by(ResultRow.created_at.desc()).limit(1))


def recent_timings(database: Database, count: int) -> list[StageTimings]:
    """Of the results of the newest jobs. A result's id is its job's, and so sorts by time."""
    with database.read() as session:
        manifests = session.scalars(select(ResultRow.manifest).order_by(ResultRow.id.desc()).limit(count)).all()
    return [StageTimings.model_validate_json(manifest) for manifest in manifests]


def summarize_queue(database: Database) -> QueueSummary:
    with database.read() as session:
        counts = dict(session.execute(select(JobRow.status, func.count()).group_by(JobRow.status)).all())
        oldest, time = session.execute(select(func.min(JobRow.due_at), now()).where(JobRow.status == "queued")).one()
    return QueueSummary(
        counts={status: counts.get(status, 0) for status in get_args(Status)},
        oldest_queued_seconds=max(0, (time - oldest).total_seconds()) if oldest else 0,
    )


def _job(job: JobRow, result: ResultRow | None, place: Place | None, with_manifest: bool) -> Job:
    fields = {name: getattr(job, name) for name in _COLUMNS_SHOWN}
    return Job(
        **fields,
        metadata=job.spec.get("metadata", {}),
        waiting=place.waiting if place else None,
        why_queued=place.why_queued if place else None,
        result=_result(job, result, with_manifest) if result else None,
    )


def _result(job: JobRow, result: ResultRow, with_manifest: bool) -> JobResult:
    manifest = Manifest.model_validate_json(result.manifest) if with_manifest else None
    return JobResult(
        **{name: getattr(result, name) for name in ("uri", "size", "kl", "top1")},
        shared=result.id != job.id,
        made_by=result.id,
        summary=manifest.quality.in_words if manifest else None,
        manifest=manifest,
    )
