"""What the engine tells whoever runs it."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from vlmfarm_core.errors import ErrorCode

Stage = Literal["fetch", "export", "calibrate", "compress", "page", "verify", "publish"]


class Progress(BaseModel):
    kind: Literal["progress"] = "progress"
    stage: Stage
    progress: float = Field(ge=0, le=1, description="The share of the whole job that is done.")
    message: str = ""


class Notice(BaseModel):
    """Something that the user should know. The manifest keeps it too."""

    kind: Literal["notice"] = "notice"
    message: str


class Resolved(BaseModel):
    """Sent before any long work. Requests with one fingerprint give the same bundle."""

    kind: Literal["resolved"] = "resolved"
    fingerprint: str


class Failure(BaseModel):
    kind: Literal["failure"] = "failure"
    code: ErrorCode
    message: str
    wait_seconds: float = 0


EngineEvent = Annotated[Progress | Notice | Resolved | Failure, Field(discriminator="kind")]
Listener = Callable[[EngineEvent], None]
