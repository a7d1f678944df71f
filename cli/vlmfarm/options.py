"""Flat options, as flags and keyword arguments give them, turned into a checked spec."""

import os
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import CompressionSpec, QualityTarget, Quantization

_PLACES = {
    **{name: ("quantization", name) for name in Quantization.model_fields},
    "max_kl": ("quality", "max_kl"),
    "max_accuracy_drop": ("quality", "max_accuracy_drop"),
    "smallest": ("quality", "smallest"),
    "metric": ("quality", "metric"),
    "quality_dataset": ("quality", "dataset"),
    "publish_samples": ("quality", "publish_samples"),
}


def nest(options: Mapping[str, Any]) -> dict[str, Any]:
    """Moves each flat option to its place in the body of POST /jobs. None means "not given"."""
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    body = {name: value for name, value in given.items() if name not in _PLACES}
    for name in given.keys() & _PLACES.keys():
        section, field = _PLACES[name]
        body = merge(body, {section: {field: given[name]}})
    return body


def merge(base: Mapping[str, Any], override: Mapping[str, Any]) -> dict[str, Any]:
    """`override` wins, field by field within each section."""
    merged = dict(base)
    for name, value in override.items():
        if not (isinstance(value, Mapping) and name in merged):
            merged[name] = value
        elif isinstance(merged[name], Mapping):  # anything else stays, for the spec to refuse
            merged[name] = {**merged[name], **value}
    return merged


def build_spec[Spec: CompressionSpec](kind: type[Spec], options: Mapping[str, Any]) -> Spec:
    try:
        return kind.model_validate(nest(options))
    except ValidationError as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, explain(error)) from None


def explain(error: ValidationError) -> str:
    """Names each field and its fault, but never its value, which may be a secret."""
    faults = []
    for fault in error.errors():
        place = ".".join(map(str, fault["loc"]))
        reason = "no such option" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
        faults.append(f"{place}: {reason}" if place else reason)
    return "; ".join(faults)


def choices(option: str) -> list[str]:
    """The values that an option allows, where they are a fixed few."""
    section = QualityTarget if option in QualityTarget.model_fields else Quantization
    schema = section.model_json_schema()["properties"].get(option, {})
    return [value for branch in schema.get("anyOf", [schema]) for value in branch.get("enum", [])]
