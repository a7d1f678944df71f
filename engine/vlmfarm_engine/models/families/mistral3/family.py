"""Mistral 3: pictures at their own size through Pixtral's tower, with neighbouring patches merged."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs, Prompter
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs


class Mistral3Prompter(Prompter):
    markers = ("[IMG]", "[IMG_BREAK]", "[IMG_END]")

    @property
    def picture_marker(self) -> str:
        return str(self.processor.image_token)


class Mistral3TorchModel(TorchModel):
    def image_features(self, inputs: Inputs) -> Tensor:
        """transformers' own fails on a picture of one token."""
        model, sizes = self.module.model, inputs["image_sizes"]
        states = model.vision_tower(inputs["pixel_values"], image_sizes=sizes, output_hidden_states=True).hidden_states
        patches = torch.cat([states[layer][0] for layer in _feature_layers(self.module)], dim=-1)
        features: Tensor = model.multi_modal_projector(patches, sizes)
        return features


class Mistral3Feeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        """The processor pads the pictures to one size."""
        side, merge, features = self.configs.vision.patch_size, self.configs.model.spatial_merge_size, []
        for padded, (height, width) in zip(inputs["pixel_values"], inputs["image_sizes"].tolist(), strict=True):
            patches = graphs.run("vision_embeddings", pixel_values=padded[None, :, :height, :width])[0]
            merged = nn.functional.unfold(patches.T.unflatten(1, (height // side, -1)), merge, stride=merge).T
            features.append(graphs.run("multi_modal_projector", image_features=merged)[0])
        return torch.cat(features)


class Mistral3Exporter(Exporter):
    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        side, projector = self.configs.vision.patch_size, _Projector(model.module.model.multi_modal_projector)
        example = {"pixel_values": torch.zeros(1, 3, 2 * side, 4 * side)}
        export_module(_Tower(model.module), out_dir, "vision_embeddings", example, {"pixel_values": [2, 3]})
        example = {"image_features": torch.zeros(2, projector.merge.in_features)}
        export_module(projector, out_dir, "multi_modal_projector", example, {"image_features": [0]})


class Mistral3(Family):
    name = "mistral3"
    prompter_class = Mistral3Prompter
    torch_model_class = Mistral3TorchModel
    exporter_class = Mistral3Exporter
    feeder_class = Mistral3Feeder


def _feature_layers(model: Any) -> list[int]:
    layers = model.config.vision_feature_layer
    return [layers] if isinstance(layers, int) else list(layers)


class _Tower(nn.Module):
    """Sees one picture, so it needs no mask. transformers makes one from sizes that a trace would freeze."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tower, self.norm = model.model.vision_tower, model.model.multi_modal_projector.norm
        self.feature_layers = _feature_layers(model)

    def forward(self, pixel_values: Tensor) -> Tensor:
        grid, longest = self.tower.patch_conv(pixel_values), self.tower.config.image_size // self.tower.patch_size
        positions = (torch.arange(grid.shape[2])[:, None] * longest + torch.arange(grid.shape[3])).flatten()
        states = [self.tower.ln_pre(grid.flatten(2).transpose(1, 2))]
        rotation = self.tower.patch_positional_embedding(states[0], positions)
        for layer in self.tower.transformer.layers:
            states.append(layer(states[-1], None, position_embeddings=rotation))
        features: Tensor = self.norm(torch.cat([states[layer][0] for layer in self.feature_layers], dim=-1))
        return features


class _Projector(nn.Module):
    def __init__(self, projector: Any) -> None:
        super().__init__()
        self.merge = projector.patch_merger.merging_layer
        self.mlp = nn.Sequential(projector.linear_1, projector.act, projector.linear_2)

    def forward(self, image_features: Tensor) -> Tensor:
        features: Tensor = self.mlp(self.merge(image_features))
        return features
