"""What registries are told, and the operator's rules for what they may start."""

import re
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, model_validator

from vlmfarm_core.manifest import Calibration, Quality, Source
from vlmfarm_core.spec import MODEL_FIELDS, TEAM_PATTERN, JobSpec, Quantization, Strict

DeliveryStatus = Literal["pending", "delivered", "failed"]
Team = Annotated[str | None, BeforeValidator(lambda name: name or None)]
"""The database writes "no team" as an empty name."""


class Lineage(BaseModel):
    job_id: str = Field(description="The job that first published the bundle under this name.")
    parent: str | None = Field(description="The source's entry in a registry, as the job named it.")
    source: Source
    recipe: Quantization
    calibration: Calibration | None


class PublishedModel(BaseModel):
    """A bundle under a name."""

    name: str = Field(description="A team's names start with the team and a dot.")
    team: Team = None
    version: int = Field(description="Counts from 1 for each name, and is never given twice.")
    uri: str = Field(description="The bundle's folder, ending in `/`.")
    result_id: str = Field(description="The same for every name that the bundle has.")
    size: int
    lineage: Lineage
    quality: Quality
    published_at: datetime


class JobEnd(BaseModel):
    id: str
    name: str | None
    model: str
    parent: str | None
    team: Team = None
    status: str
    attempt: int
    metadata: dict[str, JsonValue]
    error: dict[str, str] | None
    result: PublishedModel | None


class Announcement(BaseModel):
    """The body of a webhook."""

    type: str = Field(description="job.succeeded, job.held, job.failed or job.cancelled.")
    timestamp: datetime
    data: JobEnd


class Delivery(BaseModel):
    id: str = Field(description="A webhook carries it as `webhook-id`.")
    target: str
    event: str
    status: DeliveryStatus
    attempts: int
    detail: str = Field(description="The target's last answer, or why there was none.")
    next_try_at: datetime | None
    delivered_at: datetime | None


class Rule(Strict):
    """Which of a registry's new versions become jobs, and what jobs."""

    models: str = Field(min_length=1, description="A name, in which * stands for any text.")
    job: dict[str, Any] = Field(default_factory=dict, description="Fields of POST /jobs.")
    team: str | None = Field(None, pattern=TEAM_PATTERN, description="The team that the jobs belong to.")

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        self.spec(name="name", version="1", source="source", parent="parent")
        return self

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.models)

    def spec(self, parent: str, **values: str) -> JobSpec:
        weight_format = Quantization.model_validate(self.job.get("quantization", {})).weight_format
        fields = {"model": "{source}", "name": f"{{name}}-{weight_format}"} | self.job | {"parent": parent}
        for key in ("name", *MODEL_FIELDS):
            if isinstance(template := fields.get(key), str):
                fields[key] = re.sub(r"\{(name|version|source)\}", lambda found: values[found[1]], template)
        return JobSpec.model_validate(fields)
