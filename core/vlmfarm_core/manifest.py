"""manifest.json: the record of a bundle."""

from typing import Literal

from pydantic import BaseModel, Field

from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import Quantization

MANIFEST_NAME = "manifest.json"


class BundleFile(BaseModel):
    path: str
    size: int
    sha256: str


class Source(BaseModel):
    model: str
    revision: str = Field(description="The hub commit, or a digest of the files of a folder or S3 prefix.")
    family: str
    weights_size: int = Field(description="Bytes of weights before compression.")


class Calibration(BaseModel):
    dataset: str
    digest: str
    samples: int
    tokens: int


class Quality(BaseModel):
    kl: float = Field(description="Mean KL(float || bundle) over answer tokens of unseen samples, in nats.")
    kl_error: float = Field(description="Half the width of the 95% interval of `kl`.")
    top1: float
    samples: int
    tokens: int


class Layer(BaseModel):
    """What really ran on one weight matrix of the language model."""

    name: str
    precision: str
    group_size: int | None
    method: str
    error: float | None = Field(None, description="Squared output error on the calibration data, over the output's.")


class Check(BaseModel):
    name: str
    passed: bool
    detail: str


class Repair(BaseModel):
    cause: str
    layers: list[str]
    action: str


class RuntimeFigures(BaseModel):
    """One run on the machine that made the bundle, with the runtime's default settings."""

    runtime: str
    prompt_tokens: int = Field(description="The length of the text prompt that `first_token_seconds` is for.")
    first_token_seconds: float
    tokens_per_second: float | None = Field(description="After the first token. Null if no answer had a second.")
    memory: int = Field(description="Resident bytes, mapped weights included.")


class Example(BaseModel):
    question: str
    pictures: int
    float_answer: str
    answer: str


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    source: Source
    recipe: Quantization
    calibration: Calibration | None
    quality: Quality
    layers: list[Layer]
    checks: list[Check]
    repairs: list[Repair] = []
    runtimes: list[RuntimeFigures] = []
    examples: list[Example] = []
    notices: list[str] = []
    timings: dict[Stage, float]
    versions: dict[str, str]
    cpu: str
    files: list[BundleFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
