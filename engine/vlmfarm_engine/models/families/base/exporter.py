"""Export: a model's float OpenVINO graphs, its config and its processor's files."""

import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import openvino as ov

from vlmfarm_engine.models.families.base import tracing
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.prompter import Prompter
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import model_graphs
from vlmfarm_engine.system.errors import wrap_errors


class Exporter(ABC):
    def __init__(self, configs: Configs, prompter: Prompter) -> None:
        self.configs, self.prompter = configs, prompter

    @abstractmethod
    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        """Writes the graphs that the family's `GraphFeeder.image_features` runs."""

    def export_language(self, model: TorchModel, out_dir: Path) -> None:
        """Writes the text embeddings and the stateful language model."""
        tracing.export_language(model.decoder, model.head, out_dir, like=self.configs.text.model_type)

    def export_config(self, model: TorchModel, out_dir: Path) -> None:
        self.configs.model.save_pretrained(out_dir)

    def export_processor(self, out_dir: Path) -> Any:
        """Writes the processor's files. Returns the tokenizer, for OpenVINO's own."""
        processor = self.prompter.served_processor()
        processor.save_pretrained(out_dir)
        processor.image_processor.save_pretrained(out_dir)  # preprocessor_config.json, which GenAI reads
        return processor.tokenizer

    def copy_graphs(self, out_dir: Path) -> None:
        """In place of tracing, for a source that is an export already."""
        shutil.copyfile(self.configs.folder / "config.json", out_dir / "config.json")
        for path in model_graphs(self.configs.folder):
            with wrap_errors(f"Cannot use {path.name}"):
                graph = core.read_model(path)
                self.fix_graph(graph)
                ov.save_model(graph, out_dir / path.name, compress_to_fp16=False)

    def fix_graph(self, graph: ov.Model) -> None:  # noqa: B027
        """Changes, in place, a graph of optimum-intel's making that a stock runtime would get wrong."""
