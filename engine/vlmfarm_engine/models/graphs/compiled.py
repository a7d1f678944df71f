"""Reading, saving and compiling graphs."""

from pathlib import Path
from typing import Any

import openvino as ov
import torch
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.graphs.files import graph_path, require_written
from vlmfarm_engine.system.hardware import instruction_sets

EXACT = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
"""The runtime adds no rounding of its own, so any error is the weights'."""

core = ov.Core()


def thread_settings() -> dict[str, str]:
    """Give OpenVINO the cores that PyTorch has, and leave their choice to the system: other jobs may share the node."""
    settings = {"INFERENCE_NUM_THREADS": str(torch.get_num_threads()), "ENABLE_CPU_PINNING": "NO"}
    return settings | ({"INFERENCE_PRECISION_HINT": "f32"} if _bf16_would_crash() else {})


def can_run_bf16() -> bool:
    return "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") and not _bf16_would_crash()


def _bf16_would_crash() -> bool:
    """With AMX and one thread, OpenVINO divides by zero while it compiles a fused MLP."""
    return torch.get_num_threads() == 1 and "amx_bf16" in instruction_sets()


def save_graph(graph: ov.Model, target: Path, to_fp16: bool = False) -> None:
    # An earlier file may still be mapped, and writing over it would pull it from under its reader.
    target.with_suffix(".bin").unlink(missing_ok=True)
    ov.save_model(graph, target, compress_to_fp16=to_fp16)
    require_written(target)


def input_named(graph: ov.Model, name: str) -> Any | None:
    return next((port for port in graph.inputs if name in port.names), None)


class CompiledGraphs:
    """A folder's graphs, each compiled when it first runs. Safe to call from several threads."""

    def __init__(self, folder: Path, ov_config: dict[str, str]) -> None:
        self._folder, self._ov_config = folder, ov_config
        self._compiled: dict[str, Any] = {}

    def run(self, part: str, **inputs: Tensor) -> list[Tensor]:
        """The outputs of `openvino_<part>_model.xml`, which is given those of `inputs` that it takes."""
        if (compiled := self._compiled.get(part)) is None:
            if not (path := graph_path(self._folder, part)).is_file():
                raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"{path.name} is missing.")
            compiled = self._compiled[part] = ov.Core().compile_model(path, "CPU", self._ov_config)
        taken = {name for port in compiled.inputs for name in port.names}
        feed = {name: tensor.contiguous().numpy() for name, tensor in inputs.items() if name in taken}
        return [torch.from_numpy(output) for output in compiled.create_infer_request().infer(feed).to_tuple()]
