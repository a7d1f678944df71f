"""The database's tables. A change here needs a migration."""

from datetime import datetime
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    UniqueConstraint,
    desc,
    false,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, synonym

from vlmfarm_core.jobs import EventKind, Scope, Status
from vlmfarm_core.progress import Stage
from vlmfarm_core.registries import DeliveryStatus
from vlmfarm_storage.clock import UtcTime, now

_SERIAL = BigInteger().with_variant(Integer, "sqlite")


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: Text,
        int: BigInteger,
        float: Double,
        datetime: UtcTime,
        dict[str, Any]: JSON(none_as_null=True),
    }


class TeamOwned:
    """A team's view of the database has only its own rows of these tables. An empty name means no team."""

    team: Mapped[str] = mapped_column(default="", server_default="")


def _job_key(**options: Any) -> Mapped[str]:
    return mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), **options)


class ResultRow(TeamOwned, Base):
    """A published bundle. Several jobs may share it."""

    __tablename__ = "results"
    __table_args__ = (Index(None, "team", "size"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    fingerprint: Mapped[str | None] = mapped_column(index=True)
    prefix: Mapped[str] = mapped_column(unique=True)
    uri: Mapped[str]
    size: Mapped[int]
    kl: Mapped[float]
    top1: Mapped[float]
    manifest: Mapped[str]
    """manifest.json, to the byte."""
    created_at: Mapped[datetime] = mapped_column(default=now())


class JobRow(TeamOwned, Base):
    __tablename__ = "jobs"
    __table_args__ = (
        Index(None, "status", "id"),
        Index(None, "model", "id"),
        Index(None, "name", "id"),
        Index(None, "submitted_by", "id"),
        Index(None, "status", "deadline_at"),
        Index(None, "team", "id"),
        Index("ix_jobs_turn", "status", "team", desc("priority"), "id"),
        Index(None, "finished_at"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    """Sorts by the time of submission."""
    name: Mapped[str | None]
    model: Mapped[str]
    priority: Mapped[int]
    spec: Mapped[dict[str, Any]]
    submitted_by: Mapped[str | None]

    status: Mapped[Status] = mapped_column(Text, default="queued")
    stage: Mapped[Stage | None] = mapped_column(Text)
    progress: Mapped[float] = mapped_column(default=0)
    message: Mapped[str] = mapped_column(default="")
    error: Mapped[dict[str, Any] | None]
    result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"), index=True)
    held: Mapped[bool] = mapped_column(default=False, server_default=false())

    attempt: Mapped[int] = mapped_column(default=0)
    """Only ever rises, so it fences off every earlier worker."""
    failures: Mapped[int] = mapped_column(default=0)
    """The attempts that count against the limit."""
    worker: Mapped[str | None]
    lease_ends_at: Mapped[datetime | None]
    """Of its attempt or, while it is queued, of the worker that sizes it."""
    fence: Mapped[int] = synonym("attempt")

    estimate: Mapped[dict[str, Any] | None]
    memory: Mapped[int | None]
    """The bytes that a worker must have. Null until a worker has sized the job."""
    disk: Mapped[int | None]

    created_at: Mapped[datetime] = mapped_column(default=now())
    due_at: Mapped[datetime] = mapped_column(default=now())
    deadline_at: Mapped[datetime]
    started_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]


class AttemptRow(Base):
    __tablename__ = "attempts"

    job_id: Mapped[str] = _job_key(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    worker: Mapped[str]
    outcome: Mapped[str | None]
    """`succeeded`, `cancelled`, `handed_back` or an error code."""
    started_at: Mapped[datetime] = mapped_column(default=now())
    ended_at: Mapped[datetime | None]


class EventRow(Base):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "id"),)

    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    job_id: Mapped[str] = _job_key()
    time: Mapped[datetime] = mapped_column(default=now())
    kind: Mapped[EventKind] = mapped_column(Text)
    attempt: Mapped[int]
    stage: Mapped[Stage | None] = mapped_column(Text)
    progress: Mapped[float]
    message: Mapped[str]


class LogRow(Base):
    __tablename__ = "logs"
    __table_args__ = (Index(None, "job_id", "id"),)

    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    job_id: Mapped[str] = _job_key()
    text: Mapped[str]


class IdempotencyRow(Base):
    __tablename__ = "idempotency_keys"

    sender: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = _job_key(index=True)
    answer: Mapped[dict[str, Any]]


class SweepRow(Base):
    """A prefix of the store, or an upload, that is to be removed."""

    __tablename__ = "sweeps"

    id: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    job_id: Mapped[str]
    """Or the upload's id."""
    prefix: Mapped[str]
    due_at: Mapped[datetime] = mapped_column(index=True)


class ModelRow(TeamOwned, Base):
    """An entry of the feed. It outlives its result, so that no position or version is given twice."""

    __tablename__ = "models"
    __table_args__ = (UniqueConstraint("name", "version"), UniqueConstraint("result_id", "name"))

    position: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    name: Mapped[str]
    version: Mapped[int]
    result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id", ondelete="SET NULL"))
    job_id: Mapped[str]
    parent: Mapped[str | None]
    names: Mapped[dict[str, Any] | None]
    """What its job called the model and the samples. Null in entries of 0.1.0, which take the manifest's."""
    created_at: Mapped[datetime] = mapped_column(default=now())


class DeliveryRow(Base):
    """What a webhook or a registry is to be told. One that is pending outlives its job."""

    __tablename__ = "deliveries"
    __table_args__ = (Index(None, "target", "status", "due_at"), Index(None, "lane", "status", "number"))

    number: Mapped[int] = mapped_column(_SERIAL, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    job_id: Mapped[str] = mapped_column(index=True)
    target: Mapped[str]
    event: Mapped[str]
    body: Mapped[str]
    lane: Mapped[str | None]
    """Those of one lane go one at a time, in order."""
    status: Mapped[DeliveryStatus] = mapped_column(Text, default="pending")
    attempts: Mapped[int] = mapped_column(default=0)
    claim: Mapped[str | None]
    """New for each try, so it fences off every earlier one."""
    detail: Mapped[str] = mapped_column(default="")
    due_at: Mapped[datetime] = mapped_column(default=now())
    delivered_at: Mapped[datetime | None]
    fence: Mapped[str | None] = synonym("claim")
    lease_ends_at: Mapped[datetime] = synonym("due_at")
    """A try that has been given up simply comes due again."""


class WorkerRow(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    cpu: Mapped[str]
    instruction_sets: Mapped[list[str]] = mapped_column(JSON)
    cores: Mapped[int]
    memory: Mapped[int]
    disk: Mapped[int]
    slots: Mapped[int]
    started_at: Mapped[datetime] = mapped_column(default=now())
    seen_at: Mapped[datetime]
    lease_ends_at: Mapped[datetime]


class TokenRow(TeamOwned, Base):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    scope: Mapped[Scope] = mapped_column(Text)
    created_at: Mapped[datetime] = mapped_column(default=now())
    revoked_at: Mapped[datetime | None]


class TeamRow(Base):
    """The jobs without a team have one too, with an empty name."""

    __tablename__ = "teams"

    name: Mapped[str] = mapped_column(primary_key=True)
    max_queued_jobs: Mapped[int | None]
    max_stored_bytes: Mapped[int | None]
    last_turn_at: Mapped[datetime | None]


class UploadRow(TeamOwned, Base):
    """A sample set, a checkpoint or a part of one, for each who has sent it. The store keeps one copy."""

    __tablename__ = "upload_owners"

    upload: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(primary_key=True)
    """A token's name, `team:NAME`, or empty."""
    name: Mapped[str | None]
    size: Mapped[int | None]
    rows: Mapped[int | None]
    parts: Mapped[list[str] | None] = mapped_column(JSON(none_as_null=True))
    """Of a checkpoint. Their own rows count towards the quota."""
    arriving: Mapped[bool] = mapped_column(default=False, server_default=false())
    """Its bytes are not yet in the store."""
    created_at: Mapped[datetime] = mapped_column(default=now(), nullable=True)
    used_at: Mapped[datetime] = mapped_column(default=now(), nullable=True)


class StoreRow(Base):
    """The farm's one store, known by the id that it holds: one address can mean several disks."""

    __tablename__ = "store"

    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    """Always 1, so that there is no second row."""
    id: Mapped[str]
    uri: Mapped[str]
    """Where it was when it was recorded, for messages."""


class CounterRow(Base):
    """A total for /metrics, which outlives processes and deleted jobs."""

    __tablename__ = "counters"

    name: Mapped[str] = mapped_column(primary_key=True)
    label: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[float]
