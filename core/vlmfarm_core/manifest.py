"""manifest.json: the record of a bundle."""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from vlmfarm_core.progress import Stage
from vlmfarm_core.spec import Metric, Quantization

MANIFEST_NAME = "manifest.json"

Verdict = Literal["good", "fair", "poor"]
_VERDICT_MEANINGS: dict[Verdict, str] = {
    "good": "It stays close to the float model.",
    "fair": "It differs noticeably from the float model. Check it on your task before you ship it.",
    "poor": "It is far from the float model. Expect wrong answers.",
}


class BundleFile(BaseModel):
    path: str
    size: int
    sha256: str


class PinnedSource(BaseModel):
    name: str
    revision: str


class Source(BaseModel):
    model: str
    revision: str = Field(description="The hub commit, or a digest of the files of a folder or S3 prefix.")
    family: str
    weights_size: int = Field(description="Bytes of weights before compression.")
    adapter: PinnedSource | None = Field(None, description="The PEFT adapter that was merged.")
    base: PinnedSource | None = Field(None, description="The model that `adapter` was merged into.")


class Calibration(BaseModel):
    dataset: str
    digest: str
    samples: int
    added_samples: int = Field(0, description="Built-in samples of other kinds that our solver added.")
    tokens: int


class Accuracy(BaseModel):
    """On the scored samples that have a label. Each figure is a share."""

    metric: Metric
    samples: int
    float_model: float
    bundle: float
    drop: float = Field(description="The float model's accuracy less the bundle's.")
    drop_error: float = Field(description="Half the width of the 95% interval of `drop`.")
    lost: float | None = Field(
        None, description="The drop with nothing offset by samples that the bundle does better on."
    )

    def __str__(self) -> str:
        metric = {"word_error": "word accuracy"}.get(self.metric, self.metric.replace("_", " "))
        return (
            f"{self.bundle:.1%} against the float model's {self.float_model:.1%}, a drop of {100 * self.drop:.1f} "
            f"± {100 * self.drop_error:.1f} points ({metric}, {self.samples} labelled samples)"
        )


class Quality(BaseModel):
    """As served. A bundle of 0.1.0 has the first five fields only, measured on small pictures and short answers."""

    kl: float = Field(description="Mean KL(float || bundle) over answer tokens of unseen samples, in nats.")
    kl_error: float = Field(description="Half the width of the 95% interval of `kl`.")
    top1: float
    samples: int
    tokens: int
    verdict: Verdict | None = None
    decided: bool | None = Field(None, description="False if the intervals still reach into another verdict.")
    dataset: str | None = Field(None, description="The set that the scored samples are from, or `builtin`.")
    digest: str | None = Field(None, description="Of the scored samples, with their labels.")
    inference_precision: str | None = Field(None, description="The runtime's default on the CPU that scored them.")
    agreement: float | None = Field(None, description="The share of the float model's words that whole answers keep.")
    runaways: int | None = Field(None, description="Answers that loop or never end, where the float model's end.")
    accuracy: Accuracy | None = None

    @property
    def in_words(self) -> str:
        """What the verdict means."""
        if self.verdict is None:
            return "The checks of 0.1.0 could miss damage. Run `vlmfarm evaluate` before you ship this bundle."
        doubt = " The intervals still reach into another verdict." if self.decided is False else ""
        return _VERDICT_MEANINGS[self.verdict] + doubt

    @property
    def scored_on(self) -> str:
        if self.dataset == "builtin":
            return f"{self.samples} built-in samples"
        return f"{self.samples} samples of {self.dataset}" if self.dataset else f"{self.samples} unseen samples"


SolverStep = Literal["channel_scales", "scale_folding", "residual_fit"]


class Layer(BaseModel):
    """What really ran on one weight matrix of the language model."""

    name: str
    precision: str
    group_size: int | None
    method: str
    error: float | None = Field(None, description="Squared output error on the calibration data, over the output's.")
    skipped: list[SolverStep] = Field([], description="Steps of the solver that the layer's shape does not allow.")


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
    prompt_tokens: int = Field(description="The length of the prompt that `first_token_seconds` is for.")
    pictures: int = Field(0, description="In that prompt.")
    first_token_seconds: float = Field(description="From the request, so with the processor and the vision tower.")
    tokens_per_second: float | None = Field(description="Of one request alone. Null if no answer had two tokens.")
    batch_tokens_per_second: float | None = Field(None, description="Of 8 requests at once, on the paged graph.")
    memory: int = Field(description="The most resident bytes, mapped weights included.")
    photo_megapixels: int | None = Field(None, description="Of a large photo that it also served within `memory`.")


class Example(BaseModel):
    question: str
    pictures: int
    float_answer: str
    answer: str


class Evaluation(BaseModel):
    """What `vlmfarm evaluate` found."""

    model: str
    quality: Quality
    examples: list[Example] = Field(description="Every scored sample, those whose answers differ most first.")
    notices: list[str]


class Names(BaseModel):
    """What a request calls its model and its samples. Requests that share a result by content may differ in these."""

    model: str
    dataset: str
    quality_dataset: str | None
    adapter: str | None = None

    @classmethod
    def of(cls, spec: Mapping[str, Any]) -> Self:
        """From a request's body, which may be one that a later version has checked."""
        dataset, quality_dataset = (spec.get(section, {}).get("dataset") for section in ("quantization", "quality"))
        return cls(
            model=spec["model"],
            dataset=dataset or "builtin",
            quality_dataset=quality_dataset,
            adapter=spec.get("adapter"),
        )


class StageTimings(BaseModel):
    """The two fields of a manifest that say how far off the cost model was."""

    timings: dict[Stage, float]
    expected_timings: dict[Stage, float] = {}


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    source: Source
    recipe: Quantization
    max_pixels: int | None = Field(None, description="The most that the processor gives a picture, if that can be set.")
    calibration: Calibration | None
    quality: Quality
    layers: list[Layer]
    checks: list[Check]
    repairs: list[Repair] = []
    runtimes: list[RuntimeFigures] = []
    examples: list[Example] = []
    notices: list[str] = []
    timings: dict[Stage, float]
    expected_timings: dict[Stage, float] = Field({}, description="What the cost model expected on that machine.")
    versions: dict[str, str]
    cpu: str
    files: list[BundleFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def speed(self) -> RuntimeFigures | None:
        """With a picture, if that was measured."""
        return max(self.runtimes, key=lambda figures: figures.pictures > 0, default=None)

    def renamed(self, names: Names) -> Self:
        """The same result, as the request with these names would have recorded it."""
        renamed = self.model_copy(deep=True)
        if renamed.source.adapter and renamed.source.base:
            renamed.source.adapter.name = names.adapter or names.model
            if renamed.source.base.name == self.source.model:
                renamed.source.base.name = names.model
        renamed.source.model, renamed.recipe.dataset = names.model, names.dataset
        if renamed.calibration and renamed.calibration.dataset != "builtin":
            renamed.calibration.dataset = names.dataset
        if renamed.quality.dataset not in (None, "builtin"):
            renamed.quality.dataset = names.quality_dataset or names.dataset
        return renamed


def stored_files(manifest_text: str) -> list[BundleFile]:
    """Every file of a bundle, its manifest last."""
    content = manifest_text.encode()
    itself = BundleFile(path=MANIFEST_NAME, size=len(content), sha256=hashlib.sha256(content).hexdigest())
    return [*Manifest.model_validate_json(content).files, itself]
