"""LLaVA 1.5: one square view of each picture through CLIP and a projector."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlmfarm_engine.families.base import Family, Inputs
from vlmfarm_engine.families.graphs import Graphs
from vlmfarm_engine.families.tracing import export_module


class Llava(Family):
    name = "llava"
    served_by_genai = True

    def load_processor(self) -> Any:
        processor = super().load_processor()
        if processor.patch_size is None:  # saved before processors counted the image tokens
            processor.patch_size = self.config.vision_config.patch_size
            processor.vision_feature_select_strategy = self.config.vision_feature_select_strategy
            processor.num_additional_image_tokens = int(self.config.vision_config.model_type == "clip_vision_model")
        return processor

    def image_features(self, model: Any, inputs: Inputs) -> Tensor:
        return self.arrange(ProjectedTower(model)(self.views(inputs)), inputs, model)

    def graph_image_features(self, graphs: Graphs, inputs: Inputs) -> Tensor:
        return self.arrange(graphs.run("vision_embeddings", pixel_values=self.views(inputs))[0], inputs, None)

    def views(self, inputs: Inputs) -> Tensor:
        """[views, 3, side, side]: what the tower sees."""
        pixels: Tensor = inputs["pixel_values"]
        return pixels

    def arrange(self, features: Tensor, inputs: Inputs, model: Any | None) -> Tensor:
        """Each view's features, in the prompt's order. There is no `model` when they come from the graphs."""
        return features.flatten(0, 1)

    def export_config(self, model: Any, out_dir: Path) -> None:
        # optimum-intel takes a prompt with fewer image tokens than this, by default 576, for one of an older form.
        vision = self.config.vision_config
        self.config.image_seq_length = (vision.image_size // vision.patch_size) ** 2
        super().export_config(model, out_dir)

    def export_vision(self, model: Any, out_dir: Path) -> None:
        side = self.config.vision_config.image_size
        example = {"pixel_values": torch.zeros(1, 3, side, side)}
        export_module(ProjectedTower(model), out_dir, "vision_embeddings", example, {"pixel_values": [0, 2, 3]})


class ProjectedTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_tower = model.model.vision_tower
        self.multi_modal_projector = model.model.multi_modal_projector
        layers = model.config.vision_feature_layer
        self.feature_layers = [layers] if isinstance(layers, int) else layers
        self.first_token = int(model.config.vision_feature_select_strategy == "default")

    def forward(self, pixel_values: Tensor) -> Tensor:
        states = self.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        features = torch.cat([states[layer][:, self.first_token :] for layer in self.feature_layers], dim=-1)
        projected: Tensor = self.multi_modal_projector(features)
        return projected
