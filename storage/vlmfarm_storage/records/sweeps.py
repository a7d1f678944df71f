"""Removes files that nothing refers to. The transaction that disowns a prefix also schedules its sweep."""

from datetime import datetime

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from vlmfarm_core.jobs import ENDED
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import ALL_TEAMS, Database, lock
from vlmfarm_storage.layout import UPLOADS, bundle_prefix, progress_prefix
from vlmfarm_storage.messages import Task, TaskMessage, send_on_commit
from vlmfarm_storage.objects import ObjectStore
from vlmfarm_storage.tables import JobRow, ResultRow, SweepRow, UploadRow


def schedule(session: Session, job_id: str, prefix: str) -> None:
    session.add(SweepRow(job_id=job_id, prefix=prefix, due_at=now()))
    send_on_commit(session, TaskMessage(Task.SWEEP))


def schedule_leftovers(session: Session, job_id: str, attempt: int, due_at: datetime | ColumnElement[datetime]) -> None:
    """For what a worker may have written after it lost its lease, and so after the first sweep."""
    for prefix in (bundle_prefix(job_id, attempt), progress_prefix(job_id)):
        session.add(SweepRow(job_id=job_id, prefix=prefix, due_at=due_at))
    send_on_commit(session, TaskMessage(Task.SWEEP))


def schedule_if_deleted(database: Database, result: ResultRow) -> None:
    """After a write to a published bundle, which its own sweep may have come before."""
    with database.write() as session:
        if session.get(ResultRow, result.id) is None:
            schedule(session, result.id, result.prefix)


def sweep(database: Database, store: ObjectStore, retry_seconds: float, job_id: str | None = None) -> None:
    """Does the sweeps that are due, of one job or all. One that is cut short comes due again."""
    due = select(SweepRow).where(SweepRow.due_at <= now()).order_by(SweepRow.due_at).limit(1)
    if job_id:
        due = due.filter_by(job_id=job_id)
    while True:
        with database.read() as session:  # Mostly there is nothing, and SQLite's writers need not wait to learn that.
            if session.scalar(due) is None:
                return
        with database.write() as session:
            if (row := session.scalar(due.with_for_update(skip_locked=True))) is None:
                return
            if _is_in_use(session, row):
                session.delete(row)
                continue
            row.due_at = now(retry_seconds)
        (store.delete if _is_upload(row) else store.delete_prefix)(row.prefix)
        with database.write() as session:
            session.execute(delete(SweepRow).filter_by(id=row.id, prefix=row.prefix))


def hold_off(session: Session, key: str) -> bool:
    """Keeps sweeps from an upload until the transaction ends. False if one has begun already."""
    lock(session, key)
    return session.scalar(select(SweepRow.id).where(SweepRow.prefix == key, SweepRow.due_at > now())) is None


def _is_upload(row: SweepRow) -> bool:
    return row.prefix.startswith(f"{UPLOADS}/")


def _is_in_use(session: Session, row: SweepRow) -> bool:
    if _is_upload(row):
        lock(session, row.prefix)
        user = select(UploadRow.upload).filter_by(upload=row.job_id)
    elif row.prefix == progress_prefix(row.job_id):
        user = select(JobRow.id).where(JobRow.id == row.job_id, JobRow.status.not_in(ENDED))
    else:
        user = select(ResultRow.id).filter_by(prefix=row.prefix)
    return session.scalar(user.limit(1), execution_options=ALL_TEAMS) is not None
