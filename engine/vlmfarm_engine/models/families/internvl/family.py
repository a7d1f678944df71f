"""InternVL: a grid of square tiles and an overview, through InternViT into a language model of transformers."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import CLIPImageProcessorPil, GotOcr2ImageProcessorPil

from vlmfarm_engine.models.families.base.assembled import AssembledExporter, AssembledPrompter
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.prompter import Inputs
from vlmfarm_engine.models.families.base.stock import StockFeeder
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.base.tracing import export_module
from vlmfarm_engine.models.families.internvl.checkpoint import InternVlConfigs, InternVlTorchModel

_PICTURE, _START, _TOKEN, _END = "<image>", "<img>", "<IMG_CONTEXT>", "</img>"
_IMAGENET: dict[str, Any] = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


class InternVlPrompter(AssembledPrompter):
    configs: InternVlConfigs
    markers = (_PICTURE, _START, _TOKEN, _END)

    @cached_property
    def image_token_id(self) -> int:
        return int(self.tokenizer.get_added_vocab().get(_TOKEN, -1))

    def load_image_processor(self) -> Any:
        """The settings that GenAI reads. It cuts the tiles itself, as `process` does."""
        return CLIPImageProcessorPil(size=self.configs.tile_side, crop_size=self.configs.tile_side, **_IMAGENET)

    def process(self, text: str, pictures: list[Image]) -> Inputs:
        inputs: Inputs = {}
        if pictures:
            size = dict.fromkeys(("height", "width"), self.configs.tile_side)
            tiler = GotOcr2ImageProcessorPil(size=size, crop_to_patches=True, max_patches=self.configs.most_tiles)
            tiles = tiler(pictures, return_tensors="pt", **_IMAGENET)
            inputs["pixel_values"], counts = tiles["pixel_values"], map(int, tiles["num_patches"])
            text = re.sub(_PICTURE, lambda _: _START + _TOKEN * self.configs.tile_tokens * next(counts) + _END, text)
        return inputs | self.tokenize(text)


class InternVlExporter(AssembledExporter):
    configs: InternVlConfigs
    config_module = '''"""Lets transformers read config.json. Written by vlmfarm."""

from transformers import PreTrainedConfig


class BundleConfig(PreTrainedConfig):
    model_type = "{model_type}"

    def __init__(self, vision_config=None, **kwargs):
        super().__init__(**kwargs)
        self.vision_config = PreTrainedConfig(**(vision_config or {{}}))
'''

    def vision_settings(self) -> dict[str, Any]:
        return {**self.configs.settings["vision_config"], "image_size": self.configs.tile_side}

    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        example = {"pixel_values": torch.zeros(2, 3, self.configs.tile_side, self.configs.tile_side)}
        export_module(_ProjectedTower(model.module), out_dir, "vision_embeddings", example, {"pixel_values": [0]})


class InternVl(Family):
    name = "internvl"
    configs_class = InternVlConfigs
    prompter_class = InternVlPrompter
    torch_model_class = InternVlTorchModel
    exporter_class = InternVlExporter
    feeder_class = StockFeeder
    configs: InternVlConfigs

    @property
    def served_by_genai(self) -> bool:
        """GenAI cuts up to 12 tiles, whatever the config says."""
        return self.configs.most_tiles == 12


class _ProjectedTower(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.model

    def forward(self, pixel_values: Tensor) -> Tensor:
        features: Tensor = self.model.get_image_features(pixel_values).pooler_output
        return features
