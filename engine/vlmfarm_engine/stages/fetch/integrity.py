"""Refuses model files that are damaged or already quantized, before a library stumbles over them."""

import math
import re
import zipfile
from pathlib import Path
from typing import Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.graphs.files import shortfall, stored_constants
from vlmfarm_storage.sources import FileSource
from vlmfarm_storage.sources.model_files import LOADED_FILE, invalid_model, read_json, refuse_lfs_pointer

_QUANTIZED_TYPE = re.compile(r"[iu][1-8]|nf4|f[48](?!\d).*", re.IGNORECASE)
# Float models hold small integer tensors too, such as masks.
_SMALLEST_MATRIX = 256


def check_config(source: FileSource, path: str, file: Path) -> None:
    if LOADED_FILE.fullmatch(path) and path.endswith(".json"):
        content = read_json(source, path, lambda _: file.read_bytes())
        if path == "config.json" and _declares_quantization(content):
            raise _quantized(source, "its config.json has a quantization_config")
    elif path.endswith(".xml"):
        _check_graph(source, path, file)
    elif LOADED_FILE.fullmatch(path):
        refuse_lfs_pointer(source, path, _start(file))


def check_weights(source: FileSource, path: str, file: Path) -> None:
    start = _start(file)
    refuse_lfs_pointer(source, path, start)
    if path.endswith(".safetensors"):
        _check_safetensors(source, path, file)
    elif not path.startswith("openvino_") and (not start or (start[:2] == b"PK" and not zipfile.is_zipfile(file))):
        raise invalid_model(source, path, "is cut off")


def _check_safetensors(source: FileSource, path: str, file: Path) -> None:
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


def _check_graph(source: FileSource, path: str, file: Path) -> None:
    refuse_lfs_pointer(source, path, _start(file))
    try:
        constants = stored_constants(file)
    except ValueError as error:
        raise invalid_model(source, path, f"is cut off or damaged: {error}") from error
    for constant in constants:
        if "tokenizer" not in path and _is_quantized(constant.element_type, constant.shape):
            raise _quantized(source, f"{constant.name} in {path} is stored as {constant.element_type}")
    weights = path.removesuffix(".xml") + ".bin"
    if lack := shortfall(constants, source.file(weights).size):
        raise invalid_model(source, weights, f"is cut off or a Git LFS pointer: {lack}")


def _declares_quantization(config: dict[str, Any]) -> bool:
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    return any(section.get("quantization_config") for section in sections)


def _is_quantized(element_type: str, shape: list[int]) -> bool:
    return bool(_QUANTIZED_TYPE.fullmatch(element_type)) and len(shape) > 1 and math.prod(shape) >= _SMALLEST_MATRIX


def _quantized(source: FileSource, evidence: str) -> VlmfarmError:
    return VlmfarmError(
        ErrorCode.UNSUPPORTED_MODEL,
        f"{source.name} is already quantized: {evidence}. Start from the model in fp32, fp16 or bf16.",
    )


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(64)
