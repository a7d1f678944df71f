"""What a user asks for: the body of POST /jobs."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from vlmfarm_core.metadata import Metadata

WeightFormat = Literal["fp32", "fp16", "int8", "int4", "mxfp4", "nf4", "cb4", "int3", "int2"]
Method = Literal["auto", "fast", "best", "nncf"]
SensitivityMetric = Literal[
    "weight_quantization_error",
    "hessian_input_activation",
    "mean_activation_variance",
    "max_activation_variance",
    "mean_activation_magnitude",
]

NAMED_DATASETS = ("builtin", "contextual", "textvqa")
MAX_ARCHIVE_BYTES = 2 * 2**30
"""Both as it is sent and when it is unpacked."""
MAX_ARCHIVE_FILES = 50_000
MAX_SAMPLES = 1024
PER_CHANNEL = -1


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Quantization(Strict):
    """How to compress the language model. The names are those of `optimum-cli export openvino`."""

    weight_format: WeightFormat = "int4"
    method: Method = Field("auto", description="`nncf` is implied by awq, scale_estimation, gptq and lora_correction.")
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
    dataset: str = Field("builtin", min_length=1, max_length=1024)
    num_samples: int = Field(32, ge=1, le=MAX_SAMPLES)

    @property
    def needs_data(self) -> bool:
        return self.method != "nncf" or self.awq or self.scale_estimation or self.gptq or self.lora_correction

    @model_validator(mode="after")
    def _imply_method(self) -> Self:
        if "method" not in self.model_fields_set and (
            self.awq or self.scale_estimation or self.gptq or self.lora_correction
        ):
            self.method = "nncf"
        return self


class QualityTarget(Strict):
    max_kl: float | None = Field(None, gt=0, description="The most KL from the float model, in nats per token.")
    dataset: str | None = Field(None, min_length=1, max_length=1024, description="A separate set for the checks.")
    publish_samples: bool = Field(False, description="Let the report show your own pictures and questions.")


class CompressionSpec(Strict):
    """All that decides a bundle's content."""

    model: str = Field(min_length=1, max_length=1024, description="A Hugging Face id, a folder or an s3:// prefix.")
    revision: str | None = Field(None, min_length=1, max_length=255)
    processor: str | None = Field(None, min_length=1, max_length=1024)
    tokenizer: str | None = Field(None, min_length=1, max_length=1024)
    trust_remote_code: bool = False
    quantization: Quantization = Field(default_factory=Quantization)
    quality: QualityTarget = Field(default_factory=QualityTarget)


class JobSpec(CompressionSpec):
    name: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")
    priority: int = Field(0, ge=-100, le=100, description="Higher runs first.")
    deadline_seconds: int | None = Field(None, ge=1, le=365 * 24 * 3600, description="Counted from submission.")
    metadata: Metadata = Field(default_factory=dict)
