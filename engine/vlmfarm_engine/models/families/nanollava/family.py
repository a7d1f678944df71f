"""nanoLLaVA: each picture, padded to a square, through SigLIP and a projector into Qwen2."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import SiglipImageProcessorPil

from vlmfarm_engine.models.families.base.assembled import (
    AssembledConfigs,
    AssembledExporter,
    AssembledPrompter,
    AssembledTorchModel,
    SiglipTower,
)
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.spec import LINKED_CONFIG
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.families.base.weights import refuse_tensors
from vlmfarm_engine.models.families.nanollava import linked_config
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs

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


class NanoLlavaConfigs(AssembledConfigs):
    @property
    def pads(self) -> bool:
        return self.settings.get("image_aspect_ratio") == "pad"

    def vision_settings(self) -> dict[str, Any]:
        """`mm_vision_tower` is never opened here: the fetch stage knows what a job may read."""
        if linked_config(self.settings) is None:
            return dict(self.settings.get("vision_config") or SO400M)
        linked = self.read_json(LINKED_CONFIG)
        return dict(linked.get("vision_config", linked))


class NanoLlavaPrompter(AssembledPrompter):
    configs: NanoLlavaConfigs
    markers = ("<image>",)

    @property
    def image_token_id(self) -> int:
        return -200

    def load_image_processor(self) -> Any:
        side = self.configs.vision.image_size
        return SiglipImageProcessorPil(size={"height": side, "width": side})

    def process(self, text: str, pictures: list[Image.Image]) -> Inputs:
        side = self.configs.vision.image_size
        picture_ids = [self.image_token_id] * (side // self.configs.vision.patch_size) ** 2
        ids, *rest = self.tokenizer(text.split(self.markers[0]), add_special_tokens=False).input_ids
        for after in rest:
            ids += picture_ids + after
        inputs = {"input_ids": torch.tensor([ids])}
        if pictures:
            views = [_letterbox(picture, side) for picture in pictures] if self.configs.pads else pictures
            inputs |= self.processor.image_processor(views, return_tensors="pt")
        return inputs


class NanoLlavaTorchModel(AssembledTorchModel):
    def assemble(self, language: Any) -> nn.Module:
        # The features are those of the last layer but one.
        tower = SiglipTower(self.configs.vision, self.configs.vision.num_hidden_layers - 1)
        language.model.vision_tower = nn.ModuleDict({"vision_tower": nn.ModuleDict({"vision_model": tower})})
        width = self.configs.model.hidden_size
        language.model.mm_projector = nn.Sequential(
            nn.Linear(self.configs.vision.hidden_size, width), nn.GELU(), nn.Linear(width, width)
        )
        model: nn.Module = language
        return model

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """SigLIP's parts past the features never run. A checkpoint may hold each of them, but only whole."""
        last_layer = f"encoder.layers.{self.configs.vision.num_hidden_layers - 1}"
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

    def image_features(self, inputs: Inputs) -> Tensor:
        return ProjectedSiglip(self.module).forward(inputs["pixel_values"]).flatten(0, 1)


class NanoLlavaFeeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        return graphs.run("vision_embeddings", images=inputs["pixel_values"])[0].flatten(0, 1)


class NanoLlavaExporter(AssembledExporter):
    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        side = self.configs.vision.image_size
        example = {"images": torch.zeros(1, 3, side, side)}
        export_module(ProjectedSiglip(model.module), out_dir, "vision_embeddings", example, {"images": [0, 2, 3]})


class NanoLlava(Family):
    name = "nanollava"
    configs_class = NanoLlavaConfigs
    prompter_class = NanoLlavaPrompter
    torch_model_class = NanoLlavaTorchModel
    exporter_class = NanoLlavaExporter
    feeder_class = NanoLlavaFeeder
    configs: NanoLlavaConfigs

    @property
    def served_by_genai(self) -> bool:
        """GenAI pads every picture to 384 pixels, whatever the config says."""
        return self.configs.pads and self.configs.vision.image_size == 384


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
