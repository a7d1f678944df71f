"""Refuses model files that are damaged or already quantized, before a library stumbles over them."""

import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.sources import Source
from vlmfarm_storage.sources.model_files import invalid_model, read_json, refuse_lfs_pointer

_LOADED_JSON = re.compile(r"(\w*config|tokenizer|vocab|special_tokens_map|added_tokens|chat_template)\.json")
_QUANTIZED_TYPE = re.compile(r"[iu][1-8]|nf4|f[48](?!\d).*", re.IGNORECASE)
# Float models hold small integer tensors too, such as masks.
_SMALLEST_MATRIX = 256


def check_config(source: Source, path: str, file: Path) -> None:
    if _LOADED_JSON.fullmatch(path):
        content = read_json(source, path, lambda _: file.read_bytes())
        if path == "config.json" and _declares_quantization(content):
            raise _quantized(source, "its config.json has a quantization_config")
    elif path.endswith(".xml"):
        _check_graph(source, path, file)
    elif path.endswith((".model", ".tiktoken", "merges.txt")):
        refuse_lfs_pointer(source, path, _start(file))


def check_weights(source: Source, path: str, file: Path) -> None:
    start = _start(file)
    refuse_lfs_pointer(source, path, start)
    if path.endswith(".safetensors"):
        _check_safetensors(source, path, file)
    elif not path.startswith("openvino_") and (not start or (start[:2] == b"PK" and not zipfile.is_zipfile(file))):
        raise invalid_model(source, path, "is cut off")


def _check_safetensors(source: Source, path: str, file: Path) -> None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, framework="numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                tensor = tensors.get_slice(name)
                packed = name.endswith("qweight")
                if packed or (name.endswith("weight") and _is_quantized(tensor.get_dtype(), tensor.get_shape())):
                    raise _quantized(source, f"{name} is stored as {tensor.get_dtype()}")
    except SafetensorError as error:
        raise invalid_model(source, path, f"is cut off or damaged: {error}") from error


def _check_graph(source: Source, path: str, file: Path) -> None:
    refuse_lfs_pointer(source, path, _start(file))
    weights, end = path.removesuffix(".xml") + ".bin", 0
    for name, element_type, shape, constant_end in _constants(source, path, file):
        end = max(end, constant_end)
        if "tokenizer" not in path and _is_quantized(element_type, shape):
            raise _quantized(source, f"{name} in {path} is stored as {element_type}")
    if (size := source.file(weights).size) < end:
        raise invalid_model(source, weights, f"is cut off or a Git LFS pointer: it has {size:,} of {end:,} bytes")


def _constants(source: Source, path: str, file: Path) -> Iterator[tuple[str, str, list[int], int]]:
    try:
        for layer in ElementTree.parse(file).iter("layer"):
            if layer.get("type") == "Const" and (data := layer.find("data")) is not None:
                shape = [int(size) for size in re.findall(r"\d+", data.get("shape", ""))]
                end = int(data.get("offset", 0)) + int(data.get("size", 0))
                yield layer.get("name", ""), data.get("element_type", ""), shape, end
    except (ElementTree.ParseError, ValueError) as error:
        raise invalid_model(source, path, f"is cut off or damaged: {error}") from error


def _declares_quantization(config: dict[str, Any]) -> bool:
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    return any(section.get("quantization_config") for section in sections)


def _is_quantized(element_type: str, shape: list[int]) -> bool:
    return bool(_QUANTIZED_TYPE.fullmatch(element_type)) and len(shape) > 1 and math.prod(shape) >= _SMALLEST_MATRIX


def _quantized(source: Source, evidence: str) -> VlmfarmError:
    return VlmfarmError(
        ErrorCode.UNSUPPORTED_MODEL,
        f"{source.name} is already quantized: {evidence}. Start from the model in fp32, fp16 or bf16.",
    )


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(64)
