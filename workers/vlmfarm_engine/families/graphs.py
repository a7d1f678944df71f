"""The graphs that make a prompt, called as PyTorch modules are."""

import threading
from pathlib import Path
from typing import Any

import openvino as ov
import torch
from torch import Tensor


def graph_path(folder: Path, part: str) -> Path:
    return folder / f"openvino_{part}_model.xml"


def input_named(graph: ov.Model, name: str) -> Any | None:
    return next((port for port in graph.inputs if name in port.names), None)


class Graphs:
    """Compiles each part when it is first run. Safe to call from several threads."""

    def __init__(self, folder: Path, ov_config: dict[str, str]) -> None:
        self._folder = folder
        self._ov_config = ov_config
        self._compiled: dict[str, Any] = {}
        self._lock = threading.Lock()

    def run(self, part: str, **inputs: Tensor) -> list[Tensor]:
        """The outputs of `openvino_<part>_model.xml`, which is given those of `inputs` that it takes."""
        with self._lock:
            if part not in self._compiled:
                self._compiled[part] = ov.Core().compile_model(graph_path(self._folder, part), "CPU", self._ov_config)
        compiled = self._compiled[part]
        taken = {name for port in compiled.inputs for name in port.names}
        feed = {name: tensor.contiguous().numpy() for name, tensor in inputs.items() if name in taken}
        return [torch.from_numpy(output) for output in compiled.create_infer_request().infer(feed).to_tuple()]
