"""Phi-3-vision: an overview and crops of each picture through CLIP and a projector into Phi-3."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import CLIPVisionConfig, CLIPVisionModel

from vlmfarm_engine.compat.transformers import with_attention
from vlmfarm_engine.models.families.base.assembled import (
    AssembledConfigs,
    AssembledExporter,
    AssembledPrompter,
    AssembledTorchModel,
)
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.families.phi3_v.crops import SIDE, Cropper, joined, token_count
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs

_VISION = "model.vision_embed_tokens"
_SEPARATORS = ("sub_GN", "glb_GN")
# The tower of openai/clip-vit-large-patch14-336, which the checkpoint's own code has built in.
_CLIP = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24}


class Phi3VisionConfigs(AssembledConfigs):
    @cached_property
    def settings(self) -> dict[str, Any]:
        """transformers no longer reads the published name of the rotary embedding."""
        settings = super().settings
        if isinstance(rotation := settings.get("rope_scaling"), dict) and rotation.get("type") == "su":
            rotation["type"] = "longrope"
        return settings

    @property
    def language_type(self) -> str:
        return "phi3"

    def vision_settings(self) -> dict[str, Any]:
        return {**_CLIP, "image_size": SIDE, "patch_size": 14, **self.settings.get("vision_config", {})}

    @property
    def vision(self) -> Any:
        return CLIPVisionConfig(**self.vision_settings())


class Phi3VisionPrompter(AssembledPrompter):
    markers = ("<|image_",)
    tokenizes_in_pieces = True

    @property
    def image_token_id(self) -> int:
        return -1

    @property
    def picture_marker(self) -> str:
        """Pictures are taken in order, whatever their numbers."""
        return "<|image_1|>\n"

    def load_image_processor(self) -> Cropper:
        settings = self.configs.read_json("preprocessor_config.json")
        return Cropper(settings["num_crops"], settings["image_mean"], settings["image_std"])

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        cut = [self.processor.image_processor.cut(picture) for picture in pictures]
        ids, *rest = self.tokenizer(re.split(r"<\|image_\d+\|>", text)).input_ids
        for (_, grid), after in zip(cut, rest, strict=True):
            ids += [self.image_token_id] * token_count(grid, SIDE // self.configs.vision.patch_size) + after
        inputs = {"input_ids": torch.tensor([ids])}
        return (
            inputs | {"pixel_values": [views for views, _ in cut], "grids": [grid for _, grid in cut]}
            if cut
            else inputs
        )


class Phi3VisionTorchModel(AssembledTorchModel):
    def assemble(self, language: Any) -> nn.Module:
        merged, width = 4 * self.configs.vision.hidden_size, self.configs.text.hidden_size
        vision = language.model.vision_embed_tokens = nn.Module()
        vision.img_processor = CLIPVisionModel(with_attention(self.configs.vision, "sdpa"))
        vision.img_projection = nn.Sequential(nn.Linear(merged, width), nn.GELU(), nn.Linear(width, width))
        vision.sub_GN, vision.glb_GN = (
            nn.Parameter(torch.empty(1, 1, 1, merged)),
            nn.Parameter(torch.empty(1, 1, merged)),
        )
        model: nn.Module = language
        return model

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        tensors.pop(f"{_VISION}.wte.weight", None)  # The token table under a second name.
        return {name.replace(".img_processor.vision_model.", ".img_processor."): own for name, own in tensors.items()}

    def image_features(self, inputs: Inputs) -> Tensor:
        vision = self.module.get_submodule(_VISION)
        return _encode(inputs, _Tower(vision), _Projection(vision), vision.sub_GN, vision.glb_GN)


class Phi3VisionFeeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        return _encode(
            inputs,
            lambda views: graphs.run("vision_embeddings", pixel_values=views)[0],
            lambda tokens: graphs.run("vision_projection", input=tokens)[0],
            *(torch.tensor(self.configs.settings[name]) for name in _SEPARATORS),
        )


class Phi3VisionExporter(AssembledExporter):
    def export_config(self, model: TorchModel, out_dir: Path) -> None:
        """The runtimes look for the two learnt separators in config.json."""
        vision, file = model.module.get_submodule(_VISION), out_dir / "config.json"
        separators = {name: getattr(vision, name).tolist() for name in _SEPARATORS}
        file.write_text(json.dumps(json.loads(file.read_bytes()) | separators), encoding="utf-8")

    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        vision = model.module.get_submodule(_VISION)
        example = {"pixel_values": torch.zeros(2, 3, SIDE, SIDE)}
        export_module(_Tower(vision), out_dir, "vision_embeddings", example, {"pixel_values": [0]})
        example = {"input": torch.zeros(1, 2, vision.glb_GN.numel())}
        export_module(_Projection(vision), out_dir, "vision_projection", example, {"input": [0, 1]})


class Phi3Vision(Family):
    name = "phi3_v"
    configs_class = Phi3VisionConfigs
    prompter_class = Phi3VisionPrompter
    torch_model_class = Phi3VisionTorchModel
    exporter_class = Phi3VisionExporter
    feeder_class = Phi3VisionFeeder


class _Tower(nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.clip = vision.img_processor

    def forward(self, pixel_values: Tensor) -> Tensor:
        features: Tensor = self.clip(pixel_values, output_hidden_states=True).hidden_states[-2][:, 1:]
        return features


class _Projection(nn.Module):
    def __init__(self, vision: Any) -> None:
        super().__init__()
        self.mlp = vision.img_projection

    def forward(self, input: Tensor) -> Tensor:
        features: Tensor = self.mlp(input)
        return features


def _encode(
    inputs: Inputs, tower: Callable[[Tensor], Tensor], project: Callable[[Tensor], Tensor], *separators: Tensor
) -> Tensor:
    pictures = zip(inputs["pixel_values"], inputs["grids"], strict=True)
    return project(torch.cat([joined(tower(views), grid, *separators) for views, grid in pictures])[None])[0]
