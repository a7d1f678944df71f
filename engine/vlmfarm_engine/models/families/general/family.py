"""A model with no code of its own here. Each job first checks that the shared code runs it as transformers does."""

from pathlib import Path
from typing import ClassVar

import torch
from PIL.Image import Image
from torch import Tensor, nn

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.prompter import Inputs, Prompter
from vlmfarm_engine.models.families.base.stock import StockExporter, StockFeeder
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module


class GeneralPrompter(Prompter):
    def default_template(self) -> None:
        """A guess could calibrate and check the model on prompts that it was never trained on."""

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        """Some processors insist on a picture."""
        return super().process(text, pictures) if pictures else self.tokenize(text)


class GeneralTorchModel(TorchModel):
    attention: ClassVar[str | dict[str, str]] = {"text_config": "sdpa"}  # Only the language model must be paged.


class GeneralExporter(StockExporter):
    def export_language(self, model: TorchModel, out_dir: Path) -> None:
        """The embeddings must be the model's own, since PyTorch calibrates on them. optimum-intel may change them."""
        example = {"input": torch.zeros(1, 2, dtype=torch.long)}
        export_module(_Embeddings(model), out_dir, "text_embeddings", example, {"input": [0, 1]}, ["inputs_embeds"])
        self.export_parts(model, out_dir, "language")


class GeneralFamily(Family):
    is_general = True
    prompter_class = GeneralPrompter
    torch_model_class = GeneralTorchModel
    exporter_class = GeneralExporter
    feeder_class = StockFeeder

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.spec.model_type


class _Embeddings(nn.Module):
    def __init__(self, model: TorchModel) -> None:
        super().__init__()
        self.table = model.decoder.embed_tokens

    def forward(self, input: Tensor) -> Tensor:
        embeds: Tensor = self.table(input)
        return embeds
