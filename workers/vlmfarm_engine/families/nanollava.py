"""nanoLLaVA: each picture, padded to a square, through SigLIP and a projector into Qwen2."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import SiglipImageProcessorPil

from vlmfarm_engine.families import LINKED_CONFIG, linked_config
from vlmfarm_engine.families.assembled import AssembledFamily, SiglipTower
from vlmfarm_engine.families.base import Inputs
from vlmfarm_engine.families.graphs import Graphs
from vlmfarm_engine.families.tracing import export_module
from vlmfarm_engine.families.weights import refuse_tensors

TOWER = "model.vision_tower.vision_tower.vision_model"
# The tower of google/siglip-so400m-patch14-384, which the published checkpoints name.
SO400M = {
    "hidden_size": 1152,
    "image_size": 384,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_hidden_layers": 27,
    "patch_size": 14,
}
GREY = (127, 127, 127)


class NanoLlava(AssembledFamily):
    name = "nanollava"
    markers = ("<image>",)

    @property
    def served_by_genai(self) -> bool:  # type: ignore[override]
        """GenAI pads every picture to 384 pixels, whatever the config says."""
        return self._pads and self.vision_config.image_size == 384

    @property
    def _pads(self) -> bool:
        return self.settings.get("image_aspect_ratio") == "pad"

    @property
    def image_token_id(self) -> int:
        return -200

    def vision_settings(self) -> dict[str, Any]:
        """`mm_vision_tower` is never opened here: the fetch stage knows what a job may read."""
        if linked_config(self.settings) is None:
            return dict(self.settings.get("vision_config") or SO400M)
        linked = self.read_json(LINKED_CONFIG)
        return dict(linked.get("vision_config", linked))

    def load_image_processor(self) -> Any:
        side = self.vision_config.image_size
        return SiglipImageProcessorPil(size={"height": side, "width": side})

    def process(self, text: str, pictures: list[Image.Image]) -> Inputs:
        side = self.vision_config.image_size
        picture_ids = [self.image_token_id] * (side // self.vision_config.patch_size) ** 2
        ids, *rest = self.tokenizer(text.split(self.markers[0]), add_special_tokens=False).input_ids
        for after in rest:
            ids += picture_ids + after
        inputs = {"input_ids": torch.tensor([ids])}
        if pictures:
            views = [_letterbox(picture, side) for picture in pictures] if self._pads else pictures
            inputs |= self.processor.image_processor(views, return_tensors="pt")
        return inputs

    def assemble(self, language: Any) -> nn.Module:
        # The features are those of the last layer but one.
        tower = SiglipTower(self.vision_config, self.vision_config.num_hidden_layers - 1)
        language.model.vision_tower = nn.ModuleDict({"vision_tower": nn.ModuleDict({"vision_model": tower})})
        width = self.config.hidden_size
        language.model.mm_projector = nn.Sequential(
            nn.Linear(self.vision_config.hidden_size, width), nn.GELU(), nn.Linear(width, width)
        )
        model: nn.Module = language
        return model

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """SigLIP's parts past the features never run. A checkpoint may hold each of them, but only whole."""
        last_layer = f"encoder.layers.{self.vision_config.num_hidden_layers - 1}"
        attention = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")]
        idle_parts = {
            last_layer: _affine(*attention, "layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"),
            "post_layernorm": ["weight", "bias"],
            "head": [
                *("probe", "attention.in_proj_weight", "attention.in_proj_bias"),
                *_affine("attention.out_proj", "layernorm", "mlp.fc1", "mlp.fc2"),
            ],
        }
        for part, members in idle_parts.items():
            names = {f"{TOWER}.{part}.{member}" for member in members}
            if names & tensors.keys():
                refuse_tensors("lacks tensors", names - tensors.keys())
            tensors = {name: tensor for name, tensor in tensors.items() if name not in names}
        return tensors

    def image_features(self, model: Any, inputs: Inputs) -> Tensor:
        return ProjectedSiglip(model).forward(inputs["pixel_values"]).flatten(0, 1)

    def graph_image_features(self, graphs: Graphs, inputs: Inputs) -> Tensor:
        return graphs.run("vision_embeddings", images=inputs["pixel_values"])[0].flatten(0, 1)

    def export_vision(self, model: Any, out_dir: Path) -> None:
        side = self.vision_config.image_size
        example = {"images": torch.zeros(1, 3, side, side)}
        export_module(ProjectedSiglip(model), out_dir, "vision_embeddings", example, {"images": [0, 2, 3]})


class ProjectedSiglip(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.vision_tower = model.get_submodule(TOWER)
        self.mm_projector = model.model.mm_projector

    def forward(self, images: Tensor) -> Tensor:
        # NNCF would leave the table in float if the look-up did not depend on the input.
        positions = self.vision_tower.embeddings.position_ids.expand(images.shape[0], -1)
        features: Tensor = self.mm_projector(self.vision_tower.encode(images, positions))
        return features


def _affine(*modules: str) -> list[str]:
    return [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]


def _letterbox(picture: Image.Image, side: int) -> Image.Image:
    """Scaled and then padded, in float32, as GenAI does. The published code pads first: a pixel's shift at most."""
    scale = np.float32(side) / max(picture.size)
    width, height = (min(math.ceil(length * scale), side) for length in picture.size)
    square = Image.new("RGB", (side, side), GREY)
    square.paste(picture.resize((width, height), Image.Resampling.BICUBIC), ((side - width) // 2, (side - height) // 2))
    return square
