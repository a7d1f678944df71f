"""Parts for a model that transformers has and optimum-intel exports as it stands."""

from pathlib import Path
from typing import Any

from optimum.exporters.tasks import TasksManager
from torch import Tensor

from vlmfarm_engine.models.families.base import tracing
from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs

_TASK = "image-text-to-text"


class StockExporter(Exporter):
    """Writes the graphs for pictures and text. Those for sound and for speculative decoding are left out."""

    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        self.export_parts(model, out_dir, "vision")

    def export_language(self, model: TorchModel, out_dir: Path) -> None:
        self.export_parts(model, out_dir, "text_embeddings", "language")

    def export_parts(self, model: TorchModel, out_dir: Path, *prefixes: str) -> None:
        config = model.module.config
        make: Any = TasksManager.get_exporter_config_constructor(
            "openvino", model_type=config.model_type, task=_TASK, library_name="transformers"
        )
        whole = make(config, preprocessors=[self.prompter.processor])
        for part in (part for prefix in prefixes for part in whole.SUPPORTED_BEHAVIORS if part.startswith(prefix)):
            module = whole.get_model_for_behavior(model.module, part)
            tracing.export_part(module, whole.with_behavior(part), out_dir, part, self.fix_graph)


class StockFeeder(GraphFeeder):
    """For one vision graph, whose inputs have the names of the processor's outputs."""

    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        return graphs.run("vision_embeddings", **inputs)[0].flatten(0, -2)
