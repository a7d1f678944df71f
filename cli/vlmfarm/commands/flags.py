"""The flags that commands share. The job's fields are spelled as optimum-cli spells them."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Wait = Annotated[bool, typer.Option("--wait", "-w", help="Show progress until the end, and exit with its outcome.")]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help="The farm, in place of VLMFARM_URL.")]
DataDir = Annotated[Path | None, typer.Option(metavar="DIR", file_okay=False, help="In place of VLMFARM_DATA_DIR.")]
JobId = Annotated[str, typer.Argument(metavar="JOB_ID")]


def _flag(panel: str, names: str, text: str, metavar: str | None = None) -> Any:
    def complete(incomplete: str) -> list[str]:
        from vlmfarm.options import choices

        return choices(names.split()[0].removeprefix("--").replace("-", "_"))

    return typer.Option(
        *names.split(), help=text, metavar=metavar, autocompletion=complete, show_default=False, rich_help_panel=panel
    )


_source = functools.partial(_flag, "Source")
_recipe = functools.partial(_flag, "Recipe")
_quality = functools.partial(_flag, "Quality")
_nncf = functools.partial(_flag, "NNCF's methods")

MetricFlag = Annotated[
    str | None, _quality("--metric", "exact_match, word_error or json_fields. Default: by the labels' form.", "METRIC")
]


@dataclass
class SpecFlags:
    """None stands for a flag that was not given: the spec alone knows the defaults, and checks the values."""

    model: Annotated[str | None, _source("--model -m", "The model, in place of the MODEL argument.", "MODEL")] = None
    revision: Annotated[str | None, _source("--revision", "A branch, tag or commit on the hub.", "REF")] = None
    adapter: Annotated[str | None, _source("--adapter", "A PEFT adapter to merge into the model.", "SOURCE")] = None
    processor: Annotated[str | None, _source("--processor", "Take the processor from here.", "SOURCE")] = None
    tokenizer: Annotated[str | None, _source("--tokenizer", "Take the tokenizer from here.", "SOURCE")] = None
    max_pixels: Annotated[
        int | None, _source("--max-pixels", "The most pixels that the bundle's processor gives a picture.", "N")
    ] = None
    trust_remote_code: Annotated[
        bool | None, _source("--trust-remote-code", "Accepted, but no checkpoint's code is ever run.")
    ] = None
    task: Annotated[
        Literal["image-text-to-text", "auto"] | None, _source("--task", "Only image-text-to-text.", "TASK")
    ] = None

    weight_format: Annotated[
        str | None,
        _recipe("--weight-format", "int4 (default), int3, int2, or NNCF's: int8, fp16, nf4...", "FORMAT"),
    ] = None
    method: Annotated[
        str | None, _recipe("--method", "Our solver as auto (default), fast or best; or nncf.", "METHOD")
    ] = None
    group_size: Annotated[
        int | None, _recipe("--group-size", "Weights to a scale; -1 is per channel. Default: chosen per layer.", "N")
    ] = None
    sym: Annotated[bool | None, _recipe("--sym", "Symmetric weights, with no zero point.")] = None
    all_layers: Annotated[bool | None, _recipe("--all-layers", "Use the chosen format for the head too.")] = None
    dataset: Annotated[
        str | None,
        _recipe("--dataset", "builtin (default), textvqa, a folder, table, archive, s3:// or an upload's id.", "SET"),
    ] = None
    num_samples: Annotated[int | None, _recipe("--num-samples", "Calibrate on at most N. Default: 32.", "N")] = None

    max_kl: Annotated[float | None, _quality("--max-kl", "The most KL from the float model, as served.", "KL")] = None
    max_accuracy_drop: Annotated[
        float | None, _quality("--max-accuracy-drop", "The most accuracy lost on labels: 0.01 is one point.", "SHARE")
    ] = None
    smallest: Annotated[
        bool | None, _quality("--smallest", "Look for the smallest bundle that meets the target, below int4 too.")
    ] = None
    metric: MetricFlag = None
    quality_dataset: Annotated[str | None, _quality("--quality-dataset", "A separate set for the checks.", "SET")] = (
        None
    )
    publish_samples: Annotated[
        bool | None, _quality("--publish-samples", "Let the report show your own pictures and questions.")
    ] = None

    awq: Annotated[bool | None, _nncf("--awq", "Activation-aware weight quantization.")] = None
    scale_estimation: Annotated[bool | None, _nncf("--scale-estimation", "Fit the scales to the data.")] = None
    gptq: Annotated[bool | None, _nncf("--gptq", "NNCF's GPTQ.")] = None
    lora_correction: Annotated[bool | None, _nncf("--lora-correction", "Add low-rank corrections.")] = None
    ratio: Annotated[float | None, _nncf("--ratio", "The share of weights in the chosen format.", "SHARE")] = None
    group_size_fallback: Annotated[
        str | None,
        _nncf("--group-size-fallback", "Where the group does not fit: error, ignore or adjust.", "MODE"),
    ] = None
    backup_precision: Annotated[
        str | None,
        _nncf("--backup-precision", "For the other layers: none, int8_sym or int8_asym.", "FORMAT"),
    ] = None
    sensitivity_metric: Annotated[
        str | None, _nncf("--sensitivity-metric", "How --ratio ranks the layers.", "METRIC")
    ] = None
    codebook: Annotated[
        str | None, _nncf("--codebook", "The levels of --weight-format codebook, rising, with commas.", "LEVELS")
    ] = None
    quant_mode: Annotated[
        str | None, _nncf("--quant-mode", "Quantize activations too: int8, f8e4m3, int4_f8e4m3...", "MODE")
    ] = None
    static_vision: Annotated[
        bool | None, _nncf("--static-vision", "Quantize the vision tower's activations to int8 too.")
    ] = None
    smooth_quant_alpha: Annotated[
        float | None, _nncf("--smooth-quant-alpha", "SmoothQuant's strength, for int8 activations.", "ALPHA")
    ] = None


def with_spec_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags above. Those that the user typed arrive in its `options` parameter."""
    flags = inspect.signature(SpecFlags).parameters
    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "options"]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *flags.values())]

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in flags}
        del values["task"]
        command(**arguments, options={name: value for name, value in values.items() if value is not None})

    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
