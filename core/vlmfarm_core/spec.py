"""What a user asks for: the body of POST /jobs."""

from collections.abc import Collection
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vlmfarm_core.metadata import Metadata

WeightFormat = Literal[
    "fp32",
    "fp16",
    "int8",
    "int4",
    "int3",
    "int2",
    "nf4",
    "cb4",
    "mxfp4",
    "nvfp4",
    "fp4",
    "mxfp8_e4m3",
    "fp8_e4m3",
    "codebook",
    "adaptive_codebook",
]
QuantMode = Literal["int8", "f8e4m3", "f8e5m2", "cb4_f8e4m3", "int4_f8e4m3", "int4_f8e5m2"]
Method = Literal["auto", "fast", "best", "nncf"]
Metric = Literal["exact_match", "word_error", "json_fields"]
SensitivityMetric = Literal[
    "weight_quantization_error",
    "hessian_input_activation",
    "mean_activation_variance",
    "max_activation_variance",
    "mean_activation_magnitude",
]

NAMED_DATASETS = ("builtin", "contextual", "textvqa")
TEAM_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,39}$"
"""No dot, since one follows the team in a published name."""
TEAM_FOLDER = "{team}"
"""In a source root."""
MAX_ARCHIVE_BYTES = 2 * 2**30
"""Both as it is sent and when it is unpacked."""
MAX_ARCHIVE_FILES = 50_000
MAX_SAMPLES = 1024
MODEL_FIELDS = ("model", "adapter", "processor", "tokenizer")
"""Those that name a source of model files."""
PER_CHANNEL = -1
GROUP_SIZES = (128, 64, 32, 16)

SOLVER_BITS = {"int4": 4, "int3": 3, "int2": 2}
"""The formats that our solver writes."""
LEAST_BITS = min(SOLVER_BITS.values())
CODEBOOK_FORMATS = ("cb4", "codebook", "adaptive_codebook")
NNCF_ALGORITHMS = ("awq", "scale_estimation", "gptq", "lora_correction")
FIXED_GROUP_SIZES = {"int8": PER_CHANNEL, "mxfp4": 32, "mxfp8_e4m3": 32, "nvfp4": 16}
_QUANT_MODE_WEIGHTS: dict[QuantMode, WeightFormat] = {
    "int8": "int8",
    "f8e4m3": "fp8_e4m3",
    "f8e5m2": "fp8_e4m3",
    "cb4_f8e4m3": "cb4",
    "int4_f8e4m3": "int4",
    "int4_f8e5m2": "int4",
}
_MIXING = ("ratio", "all_layers", "backup_precision", "sensitivity_metric")
_INAPPLICABLE = {
    **dict.fromkeys(
        ("fp32", "fp16"), ("sym", "group_size", "group_size_fallback", "static_vision", *_MIXING, *NNCF_ALGORITHMS)
    ),
    "int8": (*_MIXING, *NNCF_ALGORITHMS),
    **dict.fromkeys(("cb4", "codebook"), ("lora_correction",)),
    "adaptive_codebook": ("gptq", "lora_correction", "scale_estimation"),
    **dict.fromkeys(("mxfp4", "nvfp4", "fp4", "mxfp8_e4m3", "fp8_e4m3"), NNCF_ALGORITHMS),
}


def _split_numbers(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Quantization(Strict):
    """How to compress the language model. The names are those of `optimum-cli export openvino`."""

    weight_format: WeightFormat = "int4"
    method: Method = Field("auto", description="`auto` becomes `nncf` with an option that only NNCF has, such as awq.")
    sym: bool = False
    group_size: int | None = Field(None, description="-1 is per channel. By default each layer gets its own.")
    group_size_fallback: Literal["error", "ignore", "adjust"] | None = None
    ratio: float = Field(1.0, ge=0, le=1, description="The share of weights in `weight_format`; the rest is int8.")
    all_layers: bool = False
    backup_precision: Literal["none", "int8_sym", "int8_asym"] | None = None
    sensitivity_metric: SensitivityMetric | None = None
    awq: bool = False
    scale_estimation: bool = False
    gptq: bool = False
    lora_correction: bool = False
    codebook: Annotated[list[float] | None, BeforeValidator(_split_numbers)] = Field(
        None, min_length=2, max_length=256, description="The levels of the format `codebook`, rising."
    )
    quant_mode: QuantMode | None = Field(None, description="Quantize activations too. It decides `weight_format`.")
    static_vision: bool = Field(False, description="Quantize the vision tower's activations to int8 too.")
    smooth_quant_alpha: float | None = Field(None, ge=0, le=1, description="For `quant_mode` and `static_vision`.")
    dataset: str = Field("builtin", min_length=1, max_length=1024)
    num_samples: int = Field(32, ge=1, le=MAX_SAMPLES)

    @property
    def needs_data(self) -> bool:
        if self.method != "nncf" or self._changed(NNCF_ALGORITHMS):
            return True
        if self.vision_activations or self.weight_format == "adaptive_codebook":
            return True
        if self.sensitivity_metric is None:  # as in optimum-cli, a named set makes the ranking for `ratio` data-aware
            return self.ratio < 1 and self.dataset != "builtin"
        return self.sensitivity_metric != "weight_quantization_error"

    @property
    def vision_activations(self) -> str | None:
        """The type that the vision tower's activations are quantized to, if any."""
        return self.quant_mode.rpartition("_")[2] if self.quant_mode else "int8" if self.static_vision else None

    def why_groups_misfit(self, widths: Collection[int]) -> str | None:
        """The group size must divide the number of inputs of every projection."""
        if self.group_size is None or self.group_size_fallback in ("adjust", "ignore"):
            return None
        if not (misfits := [width for width in sorted(widths) if width % self.group_size]):  # -1 divides all
            return None
        fitting = [str(size) for size in GROUP_SIZES if not any(width % size for width in widths)]
        return (
            f"A group size of {self.group_size} does not divide the language model's layers that are "
            f"{' and '.join(map(str, misfits))} wide. Sizes that fit: {', '.join([*fitting, '-1 (per channel)'])}. "
            "Or give no group size, and each layer gets the largest that fits it."
        )

    @model_validator(mode="after")
    def _imply_weight_format(self) -> Self:
        if self.quant_mode:
            implied = _QUANT_MODE_WEIGHTS[self.quant_mode]
            if self.static_vision or ("weight_format" in self.model_fields_set and self.weight_format != implied):
                raise ValueError("quant_mode cannot be used with weight_format or static_vision, which it decides")
            self.weight_format = implied
        return self

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if (self.weight_format == "codebook") != (self.codebook is not None):
            raise ValueError("codebook and weight_format codebook can be used only together")
        if any(lower >= upper for lower, upper in pairwise(self.codebook or ())):
            raise ValueError("each level of codebook must be above the one before")
        if self.smooth_quant_alpha is not None and self.vision_activations != "int8":
            raise ValueError("smooth_quant_alpha needs quant_mode int8 or static_vision")
        if inapplicable := self._changed(_INAPPLICABLE.get(self.weight_format, ())):
            raise ValueError(f"{', '.join(inapplicable)} cannot be used with weight_format {self.weight_format}")
        if self.gptq and self.lora_correction:
            raise ValueError("gptq and lora_correction cannot be used together")
        if self.ratio == 0 and self.backup_precision == "none":
            raise ValueError("ratio 0 with backup_precision none would compress nothing")
        if self.group_size is not None and self.group_size != PER_CHANNEL and self.group_size < 1:
            raise ValueError("group_size must be positive, or -1 for one scale to a channel")
        if fixed := FIXED_GROUP_SIZES.get(self.weight_format):
            if self.group_size not in (None, fixed):
                raise ValueError(f"weight_format {self.weight_format} takes only a group_size of {fixed}")
            if self.group_size_fallback == "adjust" and fixed != PER_CHANNEL:
                raise ValueError(f"group_size_fallback adjust cannot be used with weight_format {self.weight_format}")
        return self

    @model_validator(mode="after")
    def _imply_method(self) -> Self:
        nncf_only = self._changed(("sensitivity_metric", "quant_mode", *NNCF_ALGORITHMS))
        nncf_only += [f"weight_format {self.weight_format}"] * (self.weight_format not in SOLVER_BITS)
        nncf_only += ["backup_precision none"] * (self.backup_precision == "none")
        nncf_only += ["group_size_fallback ignore"] * (self.group_size_fallback == "ignore")
        if nncf_only and self.method in ("fast", "best"):
            raise ValueError(f"{', '.join(nncf_only)} needs method nncf, and cannot be used with method {self.method}")
        if nncf_only:
            self.method = "nncf"
        return self

    def _changed(self, names: tuple[str, ...]) -> list[str]:
        """Judged by value and not by presence, so that a dumped spec is as valid as the one that was typed."""
        values = {name: getattr(self, name) for name in names}
        return [
            name if value is True else f"{name} {value}"
            for name, value in values.items()
            if value != Quantization.model_fields[name].default
        ]


class QualityTarget(Strict):
    max_kl: float | None = Field(None, gt=0, description="The most KL from the float model as served, in nats a token.")
    max_accuracy_drop: float | None = Field(
        None, ge=0, lt=1, description="The most accuracy lost on labelled samples, as a share: 0.01 is one point."
    )
    smallest: bool = Field(False, description="Look for the smallest bundle that meets the target, below int4 too.")
    metric: Metric | None = Field(None, description="How answers are scored. By default the labels' form decides.")
    dataset: str | None = Field(None, min_length=1, max_length=1024, description="A separate set for the checks.")
    publish_samples: bool = Field(False, description="Let the report show your own pictures and questions.")

    @property
    def is_stated(self) -> bool:
        return self.max_kl is not None or self.max_accuracy_drop is not None


class CompressionSpec(Strict):
    """All that decides a bundle's content."""

    model: str = Field(min_length=1, max_length=1024, description="A Hugging Face id, a folder, s3:// or an upload.")
    revision: str | None = Field(None, min_length=1, max_length=255)
    adapter: str | None = Field(
        None, min_length=1, max_length=1024, description="A PEFT adapter to merge into `model`."
    )
    processor: str | None = Field(None, min_length=1, max_length=1024)
    tokenizer: str | None = Field(None, min_length=1, max_length=1024)
    trust_remote_code: bool = False
    max_pixels: int | None = Field(
        None, ge=1, le=10**9, description="The most pixels that the bundle's processor gives a picture."
    )
    quantization: Quantization = Field(default_factory=Quantization)
    quality: QualityTarget = Field(default_factory=QualityTarget)

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.quality.smallest and self.quantization.method == "nncf":
            raise ValueError("smallest needs our solver, and this recipe runs in NNCF")
        if self.quality.smallest and self.quantization.ratio < 1:
            raise ValueError("smallest chooses each layer's precision, so it cannot be used with a ratio")
        return self


class JobSpec(CompressionSpec):
    name: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")
    parent: str | None = Field(
        None, max_length=1024, pattern=r"^[^\x00-\x1f]+$", description="The source's entry in a registry, for lineage."
    )
    priority: int = Field(0, ge=-100, le=100, description="Higher runs first, within a team.")
    hold: bool = Field(False, description="Keep the result out of the feed and the registries until it is released.")
    deadline_seconds: int | None = Field(None, ge=1, le=365 * 24 * 3600, description="Counted from submission.")
    metadata: Metadata = Field(default_factory=dict)
