"""The index of model families. Importing it loads no model library."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError

if TYPE_CHECKING:
    from vlmfarm_engine.families.base import Family

# Language models whose layers are norm, attention, norm, gated MLP: the shape that the solver works on.
PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
# Where the fetch stage puts the config.json of the place that `linked_config` names.
LINKED_CONFIG = "linked_config.json"
# Where it puts the job's `max_pixels`, or null. A bundle has no such file: its processor holds the limit.
PIXEL_LIMIT = "pixel_limit.json"


@dataclass(frozen=True)
class Entry:
    title: str
    target: str
    """`module:Class`, in this package."""
    any_decoder: bool = False
    """Whether the config chooses the language model, in `text_config`."""
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Config keys that tell other models of this type apart, with the values that the family runs."""


FAMILIES = {
    "llava": Entry("LLaVA 1.5", "llava:Llava", any_decoder=True),
    "llava_next": Entry("LLaVA-NeXT", "llava_next:LlavaNext", any_decoder=True),
    "qwen2_vl": Entry("Qwen2-VL", "qwen_vl:Qwen2Vl"),
    "qwen2_5_vl": Entry("Qwen2.5-VL", "qwen_vl:Qwen25Vl"),
    "qwen3_vl": Entry("Qwen3-VL", "qwen_vl:Qwen3Vl"),
    "idefics3": Entry("Idefics3 and SmolVLM", "smolvlm:SmolVlm", any_decoder=True),
    "smolvlm": Entry("SmolVLM2", "smolvlm:SmolVlm", any_decoder=True),
    "llava-qwen2": Entry(
        "nanoLLaVA",
        "nanollava:NanoLlava",
        variants={"mm_projector_type": ("mlp2x_gelu",), "image_aspect_ratio": ("pad", "square"), "use_s2": ("False",)},
    ),
    "minicpmv": Entry("MiniCPM-V 2.6", "minicpmv:MiniCpmV", variants={"version": ("2.6",)}),
    "hunyuan_vl": Entry("HunYuan-VL", "hunyuan_vl:HunYuanVl"),
}


def check_supported(config: dict[str, Any]) -> None:
    """Refuse, from its config.json alone, a model that no family can compress."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _unsupported(f"Models of type {model_type!r} are not supported.")
    text_config = config.get("text_config")
    for key, values in FAMILIES[model_type].variants.items():
        if config.get(key) is not None and str(config[key]) not in values:
            raise _unsupported(f"config.json has {key} {config[key]!r}, not {' or '.join(values)}.")
    if FAMILIES[model_type].any_decoder:
        if not isinstance(text_config, dict):
            raise _unsupported("config.json has no text_config: name the model's conversion to transformers.")
        if (decoder := text_config.get("model_type", "llama")) not in PLAIN_DECODERS:
            raise _unsupported(f"The language model is {decoder!r}, not one of {', '.join(PLAIN_DECODERS)}.")


def linked_config(config: dict[str, Any]) -> str | None:
    """The model whose config.json describes the vision tower, if this config leaves that to one unknown to us."""
    tower = config.get("mm_vision_tower")
    known = tower == "google/siglip-so400m-patch14-384" and config.get("mm_hidden_size", 1152) == 1152
    return tower if isinstance(tower, str) and not known and not config.get("vision_config") else None


def supported_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise VlmfarmError(ErrorCode.INVALID_MODEL, f"Cannot read config.json: {error}") from error
    if not isinstance(config, dict):
        raise VlmfarmError(ErrorCode.INVALID_MODEL, "config.json does not hold a JSON object.")
    check_supported(config)
    return config


def open_family(folder: Path) -> "Family":
    """The family of a checkpoint, a float export or a bundle."""
    config = supported_config(folder)
    family: Family = resolve_name(f"{__name__}.{FAMILIES[config['model_type']].target}")(folder)
    return family


def _unsupported(cause: str) -> VlmfarmError:
    supported = ", ".join(f"{entry.title} ({model_type})" for model_type, entry in FAMILIES.items())
    return VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, f"{cause} The supported families are: {supported}.")
