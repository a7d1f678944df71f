"""The outbox. The transaction that ends a job records who must be told; telling them comes later, and may fail."""

import uuid
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import delete, exists, select
from sqlalchemy.orm import Session, aliased

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.registries import Announcement, Delivery, DeliveryStatus, JobEnd, PublishedModel
from vlmfarm_core.registry_settings import MLFLOW
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.messages import Task, TaskMessage, send_on_commit
from vlmfarm_storage.records import leases
from vlmfarm_storage.records.leases import LeaseLostError
from vlmfarm_storage.tables import DeliveryRow, JobRow


@dataclass(frozen=True)
class Claim:
    """The right to try a delivery, until `due_at` passes and someone else takes it."""

    delivery_id: str
    token: str
    job_id: str
    attempt: int
    body: str


def enqueue(session: Session, job: JobRow, model: PublishedModel | None) -> None:
    targets = [target for target in session.info["delivery_targets"] if model or target != MLFLOW]
    if not targets:
        return
    fields = {name: getattr(job, name) for name in ("id", "name", "model", "team", "status", "attempt", "error")}
    end = JobEnd(**fields, parent=job.spec.get("parent"), metadata=job.spec.get("metadata", {}), result=model)
    kind = "held" if job.held else job.status
    announcement = Announcement(type=f"job.{kind}", timestamp=session.execute(select(now())).scalar_one(), data=end)
    for target in targets:
        row = DeliveryRow(id=f"msg_{uuid.uuid4().hex}", job_id=job.id, target=target, event=announcement.type)
        row.body = announcement.model_dump_json()
        row.lane = model.name if model and target == MLFLOW else None
        session.add(row)
        send_on_commit(session, TaskMessage(Task.DELIVER, target))


def claim(database: Database, target: str, lease_seconds: float) -> Claim | None:
    earlier = aliased(DeliveryRow)
    waits_its_turn = exists().where(
        earlier.target == target,
        earlier.status == "pending",
        earlier.lane == DeliveryRow.lane,
        earlier.number < DeliveryRow.number,
    )
    is_pending = DeliveryRow.status == "pending"
    due = select(DeliveryRow.id).where(DeliveryRow.target == target, is_pending, DeliveryRow.due_at <= now())
    first = due.where(~waits_its_turn).order_by(DeliveryRow.due_at, DeliveryRow.number).limit(1)
    while True:
        with database.read() as session:
            if (delivery_id := session.scalar(first)) is None:
                return None
        with database.write() as session:
            token, which = uuid.uuid4().hex, is_pending & (DeliveryRow.id == delivery_id)
            attempts = DeliveryRow.attempts + 1
            if row := leases.claim(session, DeliveryRow, which, lease_seconds, fence=token, attempts=attempts):
                return Claim(row.id, token, row.job_id, row.attempts, row.body)


def renew(database: Database, held: Claim, lease_seconds: float) -> bool:
    """Whether the claim still stands."""
    with suppress(LeaseLostError), leases.holding(database, DeliveryRow, held.delivery_id, held.token) as (_, row):
        row.lease_ends_at = now(lease_seconds)
        return True
    return False


def settle(database: Database, held: Claim, status: DeliveryStatus, detail: str, retry_seconds: float = 0) -> None:
    holding = leases.holding(database, DeliveryRow, held.delivery_id, held.token)
    with suppress(LeaseLostError), holding as (session, row):
        row.status, row.detail, row.due_at, row.claim = status, detail, now(retry_seconds), None
        if status == "delivered":
            row.delivered_at = now()
        if status == "pending":
            send_on_commit(session, TaskMessage(Task.DELIVER, row.target, retry_seconds))
    if status != "pending":
        with database.write() as session:  # Afterwards, so that a job deleted meanwhile is seen.
            if session.get(JobRow, held.job_id) is None:
                session.execute(delete(DeliveryRow).filter_by(id=held.delivery_id))


def forget_settled(session: Session, job_id: str) -> None:
    """Of a job that is being deleted. Those that are pending still go out, and are forgotten then."""
    session.execute(delete(DeliveryRow).filter_by(job_id=job_id).where(DeliveryRow.status != "pending"))


def withdraw(session: Session, result_id: str) -> None:
    """A bundle that is being deleted must not become a registry's newest version."""
    about_it = DeliveryRow.body.contains(f'"result_id":"{result_id}"')
    session.execute(delete(DeliveryRow).filter_by(target=MLFLOW, status="pending").where(about_it))


def replay(database: Database, job_id: str, delivery_id: str) -> Delivery:
    """Makes a delivery due now, with all its attempts. One that is being tried is left to that try."""
    with database.write() as session:
        wanted = select(DeliveryRow).filter_by(id=delivery_id, job_id=job_id).with_for_update()
        if not delivery_id.isprintable() or (row := session.scalar(wanted)) is None:
            raise VlmfarmError(ErrorCode.NOT_FOUND, f"The job has no delivery {delivery_id!r}.")
        if row.claim is None:
            row.status, row.attempts, row.due_at = "pending", 0, now()
            session.flush()
            send_on_commit(session, TaskMessage(Task.DELIVER, row.target))
        return _shown(row)


def of_job(session: Session, job_id: str) -> list[Delivery]:
    rows = session.scalars(select(DeliveryRow).filter_by(job_id=job_id).order_by(DeliveryRow.number))
    return [_shown(row) for row in rows]


def _shown(row: DeliveryRow) -> Delivery:
    fields = {name: getattr(row, name) for name in Delivery.model_fields if name != "next_try_at"}
    return Delivery(**fields, next_try_at=row.due_at if row.status == "pending" else None)
