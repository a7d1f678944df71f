"""The graphs that make a prompt, called as PyTorch modules are."""

from pathlib import Path
from typing import Any

import openvino as ov
import torch
from torch import Tensor

from vlmfarm_core.errors import ErrorCode, VlmfarmError


def graph_path(folder: Path, part: str) -> Path:
    return folder / f"openvino_{part}_model.xml"


def input_named(graph: ov.Model, name: str) -> Any | None:
    return next((port for port in graph.inputs if name in port.names), None)


class Graphs:
    """Every graph of a folder but the language model's, compiled. Safe to call from several threads."""

    def __init__(self, folder: Path, ov_config: dict[str, str]) -> None:
        self._folder = folder
        paths = set(folder.glob(graph_path(Path(), "*").name)) - {graph_path(folder, "language")}
        self._compiled = {path: ov.Core().compile_model(path, "CPU", ov_config) for path in paths}

    def run(self, part: str, **inputs: Tensor) -> list[Tensor]:
        """The outputs of `openvino_<part>_model.xml`, which is given those of `inputs` that it takes."""
        path = graph_path(self._folder, part)
        if (compiled := self._compiled.get(path)) is None:
            raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"{path.name} is missing.")
        taken = {name for port in compiled.inputs for name in port.names}
        feed = {name: tensor.contiguous().numpy() for name, tensor in inputs.items() if name in taken}
        return [torch.from_numpy(output) for output in compiled.create_infer_request().infer(feed).to_tuple()]
