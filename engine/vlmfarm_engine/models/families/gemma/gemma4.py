"""Gemma 4: pictures keep their shape. The small models give each layer an input of its own from a second table.

A token's row of that table follows its embedding in `Prompt.embeds`, so it goes wherever the token goes.
"""

from typing import Any

import openvino as ov
import torch
from torch import Tensor

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import Feed
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.stock import StockExporter, StockFeeder
from vlmfarm_engine.models.families.gemma.gemma3 import Gemma3Prompter, Gemma3TorchModel
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs
from vlmfarm_engine.models.prompt import Prompt


class Gemma4Prompter(Gemma3Prompter):
    markers = ("<|image|>", "<|image>", "<image|>", "<|audio|>")

    @property
    def filler_token_id(self) -> int:
        return int(self.configs.text.pad_token_id)


class Gemma4TorchModel(Gemma3TorchModel):
    def embed_tokens(self, ids: Tensor) -> Tensor:
        tables = [table for name, table in self.decoder.named_children() if name.startswith("embed_tokens")]
        return torch.cat([table(ids) for table in tables], dim=-1)

    def decoder_arguments(self, embeds: Tensor, positions: Tensor) -> dict[str, Any]:
        own, per_layer = _split(self.configs.text, embeds)
        return super().decoder_arguments(own, positions) | {
            "per_layer_inputs": per_layer if per_layer.numel() else None
        }

    def sees_whole_pictures(self, layer: int) -> bool:
        text = self.configs.text
        return bool(text.use_bidirectional_attention == "vision" and text.layer_types[layer] == "sliding_attention")


class Gemma4Feeder(StockFeeder):
    def embed_tokens(self, graphs: CompiledGraphs, ids: Tensor) -> Tensor:
        embeds = super().embed_tokens(graphs, ids)
        if not self.configs.text.hidden_size_per_layer_input:
            return embeds
        return torch.cat([embeds, graphs.run("text_embeddings_per_layer", input_ids=ids)[0].flatten(2)], dim=-1)

    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        """The graph is traced for one picture."""
        names, encode = ("pixel_values", "image_position_ids"), super().image_features
        pictures = zip(*(inputs[name].split(1) for name in names), strict=True)
        return torch.cat([encode(graphs, dict(zip(names, own, strict=True))) for own in pictures])

    def extra_language_inputs(self, graph: ov.Model, prompt: Prompt, paged: bool) -> Feed:
        own, per_layer = _split(self.configs.text, prompt.embeds)
        return {
            "inputs_embeds": (own if paged else own[None]).numpy(),
            "per_layer_inputs": per_layer.unsqueeze(int(paged)).numpy(),
        }


class Gemma4(Family):
    name = "gemma4"
    prompter_class = Gemma4Prompter
    torch_model_class = Gemma4TorchModel
    exporter_class = StockExporter
    feeder_class = Gemma4Feeder


def _split(text: Any, embeds: Tensor) -> tuple[Tensor, Tensor]:
    per_layer = embeds[..., text.hidden_size :].unflatten(
        -1, (text.num_hidden_layers, text.hidden_size_per_layer_input)
    )
    return embeds[..., : text.hidden_size], per_layer
