"""The queued jobs, in the order of their turns."""

from sqlalchemy import ColumnElement, and_, or_, select, update

from vlmfarm_core.jobs import Estimate
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import JobRow


def next_that_fits(database: Database, memory: int, disk: int) -> JobRow | None:
    """The first job that fits in this room, or that might because it has no size yet."""
    return _first(database, or_(JobRow.memory.is_(None), and_(JobRow.memory <= memory, JobRow.disk <= disk)))


def next_without_size(database: Database) -> JobRow | None:
    return _first(database, JobRow.memory.is_(None))


def set_size(database: Database, job_id: str, estimate: Estimate | None) -> None:
    """A job without an estimate fits anywhere: the engine will name what is wrong with its model."""
    with database.write() as session:
        size = {"memory": estimate.memory, "disk": estimate.disk} if estimate else {"memory": 0, "disk": 0}
        job = update(JobRow).where(JobRow.id == job_id, JobRow.memory.is_(None))
        session.execute(job.values(estimate=estimate and estimate.model_dump(), **size))


def _first(database: Database, condition: ColumnElement[bool]) -> JobRow | None:
    with database.read() as session:
        due = select(JobRow).where(JobRow.status == "queued", JobRow.due_at <= now(), JobRow.deadline_at > now())
        return session.scalar(due.where(condition).order_by(JobRow.priority.desc(), JobRow.id).limit(1))
