"""What the API answers."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ByteSize, Field, JsonValue

from vlmfarm_core.errors import ErrorCode
from vlmfarm_core.manifest import Manifest, Quality, RuntimeFigures, Source
from vlmfarm_core.progress import Stage
from vlmfarm_core.registries import Delivery, PublishedModel, Team
from vlmfarm_core.spec import Quantization

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
EventKind = Literal["queued", "started", "progress", "notice", "requeued", "succeeded", "failed", "cancelled"]
Scope = Literal["read", "submit", "admin"]
ENDED: tuple[Status, ...] = ("succeeded", "failed", "cancelled")
LOG_CURSOR_HEADER = "Log-Cursor"


class Page[Item](BaseModel):
    items: list[Item]
    next: str | None = Field(None, description="Give it as `after` for the next page. Null on the last.")


class Estimate(BaseModel):
    memory: int = Field(description="Bytes.")
    disk: int = Field(description="Bytes.")
    seconds: float = Field(description="On `cores` cores, without downloads.")
    cores: int
    parameters: int


class JobError(BaseModel):
    code: ErrorCode
    message: str


class Placement(Estimate):
    fits: bool = Field(description="Whether a live worker has the room.")
    waiting: str | None = Field(description="If none has, why.")
    error: JobError | None = Field(None, description="How the job would fail, if the model's config already shows it.")


class JobResult(BaseModel):
    uri: str = Field(description="The bundle's folder, ending in `/`.")
    size: int
    kl: float
    top1: float
    shared: bool = Field(description="An earlier job made this bundle.")
    made_by: str | None = Field(None, description="The id of the job that made it.")
    summary: str | None = Field(None, description="What the verdict means, in words. Null in lists of jobs.")
    manifest: Manifest | None = Field(description="Null in lists of jobs.")


class ResultSummary(BaseModel):
    """What it takes to compare a bundle with others."""

    id: str = Field(description="The oldest job that has the bundle.")
    name: str | None
    spec: dict[str, JsonValue] = Field(description="That job's request.")
    size: int
    weights_size: int = Field(description="The part of `size` that is weights.")
    weights_digest: str
    source: Source
    recipe: Quantization
    quality: Quality
    speed: RuntimeFigures | None


class Job(BaseModel):
    id: str
    name: str | None
    model: str
    priority: int
    metadata: dict[str, JsonValue]
    spec: dict[str, JsonValue] = Field(description="The request, as it was sent.")
    submitted_by: str | None = Field(description="The token's name.")
    team: Team = None
    status: Status
    held: bool = Field(False, description="The result stays out of the feed and the registries until it is released.")
    stage: Stage | None
    progress: float
    message: str = Field(description="What the stage is doing.")
    waiting: str | None = Field(description="Why no live worker can take this queued job.")
    why_queued: str | None = Field(None, description="`waiting`, or else the jobs ahead or the failure being retried.")
    attempt: int
    worker: str | None
    estimate: Estimate | None
    error: JobError | None
    result: JobResult | None
    deliveries: list[Delivery] | None = Field(None, description="To webhooks and MLflow. Null in lists of jobs.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    deadline_at: datetime


class JobPage(Page[Job]):
    previous: str | None = Field(None, description="Give it as `before` for the page before. Null on the first.")


class JobEvent(BaseModel):
    id: int = Field(description="Give it as `after` for the later events.")
    time: datetime
    kind: EventKind
    attempt: int
    stage: Stage | None
    progress: float
    message: str


class Artifact(BaseModel):
    path: str
    size: int
    sha256: str
    url: str = Field(description="On this API. It takes the token, and honours Range.")
    direct_url: str | None = Field(description="Presigned, on the S3 server, for six hours. Send no token to it.")


class FeedEntry(PublishedModel):
    cursor: str = Field(description="Give it as `after` for the entries after this one.")
    files: list[Artifact]


class Worker(BaseModel):
    id: str
    host: str
    cpu: str
    instruction_sets: list[str]
    cores: int
    memory: int
    disk: int = Field(description="Free bytes.")
    slots: int
    jobs: list[str] = []
    started_at: datetime
    seen_at: datetime


class QueueSummary(BaseModel):
    counts: dict[Status, int]
    oldest_queued_seconds: float


class Identity(BaseModel):
    name: str | None = Field(description="The token's. Null on a farm without tokens.")
    scope: Scope
    team: Team


class Token(BaseModel):
    name: str
    scope: Scope
    team: Team
    created_at: datetime
    revoked_at: datetime | None


class Quotas(BaseModel):
    max_queued_jobs: int | None = Field(None, ge=0, lt=2**63)
    max_stored_bytes: ByteSize | None = Field(None, lt=2**63)


class TeamUsage(Quotas):
    name: str
    queued_jobs: int
    stored_bytes: int


class StoredUpload(BaseModel):
    id: str
    name: str | None
    size: int | None = Field(description="Bytes.")
    rows: int | None = Field(description="Of a sample set.")
    owners: list[str] = Field(description="The tokens that have sent it. A team's tokens count as one, `team:NAME`.")
    created_at: datetime
    used_at: datetime = Field(description="When it was last sent, or named by a job. Retention counts from here.")


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: ErrorCode
