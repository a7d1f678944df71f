"""The workers that are alive, and the room that they have."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import delete, exists, func, or_, select
from sqlalchemy.orm import Session

from vlmfarm_core.jobs import Worker
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import JobRow, WorkerRow

_FORGOTTEN_AFTER_SECONDS = 3600


def report(database: Database, worker_id: str, lease_seconds: float, **facts: Any) -> None:
    with database.write() as session:
        session.merge(WorkerRow(id=worker_id, seen_at=now(), lease_ends_at=now(lease_seconds), **facts))


def forget(database: Database, worker_id: str) -> None:
    """Also forgets those that have long been silent."""
    with database.write() as session:
        silent = WorkerRow.lease_ends_at < now(-_FORGOTTEN_AFTER_SECONDS)
        session.execute(delete(WorkerRow).where(or_(WorkerRow.id == worker_id, silent)))


def list_workers(database: Database) -> list[Worker]:
    with database.read() as session:
        rows = session.scalars(select(WorkerRow).where(WorkerRow.lease_ends_at > now()).order_by(WorkerRow.id))
        workers = {row.id: Worker.model_validate(row, from_attributes=True) for row in rows}
        for job_id, worker_id in session.execute(select(JobRow.id, JobRow.worker).where(JobRow.status == "running")):
            if worker_id in workers:
                workers[worker_id].jobs.append(job_id)
    return list(workers.values())


def with_room_for(database: Database, job_id: str) -> Sequence[str]:
    """If the job is ready to run, the live workers that are large enough and have a free slot, least busy first."""
    running = select(func.count()).where(JobRow.status == "running", JobRow.worker == WorkerRow.id).scalar_subquery()
    is_ready = (JobRow.id == job_id, JobRow.status == "queued")
    fits = exists().where(*is_ready, JobRow.memory <= WorkerRow.memory, JobRow.disk <= WorkerRow.disk)
    free = select(WorkerRow.id).where(WorkerRow.lease_ends_at > now(), WorkerRow.slots > running, fits)
    with database.read() as session:
        return session.scalars(free.order_by(running, func.random())).all()


def live_rooms(session: Session) -> Sequence[tuple[int, int]]:
    """Each live worker's memory and free disk."""
    rooms = select(WorkerRow.memory, WorkerRow.disk).where(WorkerRow.lease_ends_at > now())
    return [(memory, disk) for memory, disk in session.execute(rooms)]


def why_none_fits(rooms: Sequence[tuple[int, int]], memory: int, disk: int) -> str | None:
    if not rooms:
        return "No worker is alive."
    if any(memory <= its_memory and disk <= its_disk for its_memory, its_disk in rooms):
        return None
    return f"The job fits no live worker: it needs {_room(memory, disk)}, and the largest has {_room(*max(rooms))}."


def _room(memory: int, disk: int) -> str:
    return f"{memory / 1e9:.1f} GB of memory and {disk / 1e9:.1f} GB of disk"
