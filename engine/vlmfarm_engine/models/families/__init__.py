"""Finds the family of a model. Importing this loads no model library.

Each folder here but `base` is one family. Its `__init__.py` lists `SPECS`, and nothing else in the engine names it.
"""

import json
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base.spec import FamilySpec, text_settings
from vlmfarm_engine.models.families.lacking import LACKING

# For families whose config chooses the language model. These need nothing but embeddings and positions.
PLAIN_DECODERS = ("llama", "mistral", "qwen2", "qwen3", "phi3")


@cache
def family_specs() -> dict[str, FamilySpec]:
    """By `model_type`."""
    packages = [
        import_module(f"{__name__}.{found.name}")
        for found in iter_modules(__path__)
        if found.ispkg and found.name != "base"
    ]
    return {spec.model_type: spec for package in packages for spec in package.SPECS}


def find_spec(config: dict[str, Any]) -> FamilySpec | None:
    model_type = config.get("model_type")
    return family_specs().get(model_type) if isinstance(model_type, str) else None


def check_supported(config: dict[str, Any]) -> FamilySpec:
    """Refuses, from its config.json alone, a model that no family can compress."""
    if (spec := find_spec(config)) is None:
        reason = LACKING.get(str(config.get("model_type")), "optimum-intel cannot export them for OpenVINO")
        raise _unsupported(f"Models of type {config.get('model_type')!r} are not supported: {reason}.")
    for key, values in spec.variants.items():
        if config.get(key) is not None and str(config[key]) not in values:
            raise _unsupported(f"config.json has {key} {config[key]!r}, not {' or '.join(values)}.")
    if spec.any_decoder:
        if (text_config := text_settings(config)) is config:
            raise _unsupported("config.json has no text_config: name the model's conversion to transformers.")
        if (decoder := text_config.get("model_type", "llama")) not in PLAIN_DECODERS:
            raise _unsupported(f"The language model is {decoder!r}, not one of {', '.join(PLAIN_DECODERS)}.")
    return spec


def read_model_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise VlmfarmError(ErrorCode.INVALID_MODEL, f"Cannot read config.json: {error}") from error
    if not isinstance(config, dict):
        raise VlmfarmError(ErrorCode.INVALID_MODEL, "config.json does not hold a JSON object.")
    return config


def _unsupported(cause: str) -> VlmfarmError:
    supported = ", ".join(f"{spec.title} ({spec.model_type})" for spec in family_specs().values())
    return VlmfarmError(ErrorCode.UNSUPPORTED_MODEL, f"{cause} The supported families are: {supported}.")
