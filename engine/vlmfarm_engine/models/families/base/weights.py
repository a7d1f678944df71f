"""A checkpoint's tensors: memory-mapped, in their stored types, and loaded strictly."""

import pickle
import re
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.system.errors import wrap_errors
from vlmfarm_storage.sources.folder import FolderSource
from vlmfarm_storage.sources.model_files import UNGATHERED_ZERO, weight_files

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# Older versions of transformers saved these, though they follow from the config.
DERIVED_TENSORS = ("position_ids", "rotary_emb.inv_freq")
_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I64": torch.int64, "BOOL": torch.bool}
# torch.compile and DistributedDataParallel leave these in the names of what they wrap.
_WRAPPERS = re.compile(r"^module\.|_orig_mod\.")


def read_tensors(folder: Path) -> dict[str, Tensor]:
    files = weight_files(FolderSource(folder))
    return {name: tensor for file in files for name, tensor in read_tensor_file(folder / file, file).items()}


def read_tensor_file(file: Path, name: str) -> dict[str, Tensor]:
    with wrap_errors(f"Cannot read {name}"):
        return _tidied(load_file(file) if name.endswith(".safetensors") else _unpickle(file))


def meta_tensors(headers: Mapping[str, tuple[str, list[int]]]) -> dict[str, Tensor]:
    """Tensors without values, from safetensors' types and shapes. Every quantized type becomes uint8."""
    with wrap_errors("Cannot read the weights' header"):
        return _tidied(
            {
                name: torch.empty(shape, dtype=_TYPES.get(kind, torch.uint8), device="meta")
                for name, (kind, shape) in headers.items()
            }
        )


def with_tied(tensors: Mapping[str, Tensor], tied: Mapping[str, str]) -> dict[str, Tensor]:
    """`tied` pairs names that share a tensor, of which a checkpoint need hold only one."""
    tensors = dict(tensors)
    for one, other in tied.items():
        if one in tensors:
            tensors.setdefault(other, tensors[one])
        elif other in tensors:
            tensors[one] = tensors[other]
    return tensors


def refuse_empty(tensors: Mapping[str, Tensor], what: str) -> None:
    if (empty := sorted(name for name, tensor in tensors.items() if not tensor.numel())) or not tensors:
        fault = f"has empty tensors, such as {empty[0]}" if empty else "has no tensors"
        raise VlmfarmError(ErrorCode.INVALID_MODEL, f"{what} {fault}. {UNGATHERED_ZERO}.")


def _tidied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items() if not name.endswith(DERIVED_TENSORS)}


def assign_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> nn.Module:
    """Fill a model that was made under accelerate's `init_empty_weights`, without copying."""
    refuse_empty(tensors, "The checkpoint")
    expected = model.state_dict()
    refuse_tensors(
        "is already quantized: it has weights that are not fp32, fp16 or bf16",
        [name for name, one in tensors.items() if name.endswith("weight") and one.dtype not in FLOAT_TYPES],
        ErrorCode.UNSUPPORTED_MODEL,
    )
    refuse_tensors("lacks tensors", expected.keys() - tensors.keys())
    refuse_tensors("has tensors that the model does not use", tensors.keys() - expected.keys())
    refuse_tensors(
        "has tensors of other shapes than config.json says",
        [name for name, tensor in tensors.items() if tensor.shape != expected[name].shape],
    )
    model.load_state_dict(tensors, assign=True)
    return model.eval().requires_grad_(False)


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        content = None  # torch's own message advises turning the protection off
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise ValueError("pickled weights may hold plain tensors only")
    return content


def refuse_tensors(fault: str, names: Collection[str], code: ErrorCode = ErrorCode.INVALID_MODEL) -> None:
    if names:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise VlmfarmError(code, f"The checkpoint {fault}: {', '.join(sorted(names)[:5])}{more}.")
