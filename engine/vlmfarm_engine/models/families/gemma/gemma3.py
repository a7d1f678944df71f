"""Gemma 3: one square view through SigLIP. A picture's tokens all see each other, and most layers have a window."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.prompter import Prompter
from vlmfarm_engine.models.families.base.stock import StockExporter, StockFeeder
from vlmfarm_engine.models.families.base.torch_model import TorchModel


class Gemma3Prompter(Prompter):
    markers: ClassVar[tuple[str, ...]] = ("<start_of_image>", "<image_soft_token>", "<end_of_image>")

    @property
    def picture_marker(self) -> str:
        return str(self.processor.image_token)


class Gemma3TorchModel(TorchModel):
    def load(self, tensors: Mapping[str, Tensor] | None = None) -> Self:
        super().load(tensors)
        for name, module in list(self.decoder.named_children()):
            if isinstance(module, nn.Embedding):
                setattr(self.decoder, name, ScaledTable(module))
        return self

    def sees_whole_pictures(self, layer: int) -> bool:
        return True


class Gemma3(Family):
    name = "gemma3"
    prompter_class = Gemma3Prompter
    torch_model_class = Gemma3TorchModel
    exporter_class = StockExporter
    feeder_class = StockFeeder


class ScaledTable(nn.Module):
    """The tracer would copy Gemma's own class of table to float32, and that class rounds its factor to 16 bits."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table, self.factor = nn.Embedding.from_pretrained(table.weight), table.scalar_embed_scale

    def forward(self, input: Tensor) -> Tensor:
        embeds: Tensor = self.table(input) * self.factor
        return embeds
