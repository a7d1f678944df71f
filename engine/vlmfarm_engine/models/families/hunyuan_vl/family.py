"""HunYuan-VL: pictures at their own size, and positions of three or four axes (XD-RoPE)."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import HunYuanVLImageProcessor, HunYuanVLProcessor, TokenizersBackend

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.chat_template import Chat
from vlmfarm_engine.models.families.base import tracing
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.exporter import Exporter
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs, Prompter
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.families.hunyuan_vl.vision import AnySizeTower, interpolate_as_tencent
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs

_EMPTY_SYSTEM_TURN = (
    "{%- if messages[0]['role'] != 'system' -%}"
    "{%- set messages = [{'role': 'system', 'content': ''}] + messages -%}{%- endif -%}"
)


class HunYuanConfigs(Configs):
    @property
    def is_tencents(self) -> bool:
        """Whether Tencent's own code saved it. A model that transformers has saved was also trained or run there."""
        return "text_config" not in self.settings

    @property
    def axes(self) -> int:
        """Position, column, row and picture. With three, the first is left out."""
        axes = len(self.text.rope_parameters.get("mrope_section") or ())
        if axes not in (3, 4):
            raise VlmfarmError(ErrorCode.INVALID_MODEL, "config.json needs an xdrope_section of three or four numbers.")
        return axes


class HunYuanPrompter(Prompter):
    configs: HunYuanConfigs
    keeps_picture_size = True

    def load_processor(self) -> Any:
        folder, config = self.configs.folder, self.configs.model
        tokenizer = TokenizersBackend.from_pretrained(folder)
        if not hasattr(tokenizer, "image_start_token"):  # saved before transformers had the model
            ids = {
                "image_token": self.image_token_id,
                "image_start_token": getattr(config, "image_start_token_id", config.im_start_id),
                "image_end_token": getattr(config, "image_end_token_id", config.im_end_id),
            }
            names = {role: tokenizer.convert_ids_to_tokens(token) for role, token in ids.items()}
            tokenizer = TokenizersBackend.from_pretrained(folder, **names)
        template = HunYuanVLProcessor.get_processor_dict(folder)[0].get("chat_template")
        return HunYuanVLProcessor(HunYuanVLImageProcessor.from_pretrained(folder), tokenizer, template)

    @cached_property
    def published_template(self) -> str | None:
        """Tencent always sends a system turn, empty if need be, and the template marks its end with a token."""
        template = super().published_template
        return _EMPTY_SYSTEM_TURN + template if template and self.configs.is_tencents else template

    def chat_prompt(self, chat: Chat) -> str:
        """The first published template leaves out the tokens around a picture, which the processor insists on."""
        bare = self.processor.image_token
        wrapped = self.processor.image_start_token + bare + self.processor.image_end_token
        return super().chat_prompt(chat).replace(wrapped, bare).replace(bare, wrapped)

    def positions(self, inputs: Inputs) -> Tensor:
        ids = inputs["input_ids"][0]
        positions = torch.arange(len(ids)).repeat(self.configs.axes, 1)
        places = (ids == self.image_token_id).nonzero()[:, 0]
        merge = self.configs.vision.spatial_merge_size
        for picture, (_, rows, columns) in enumerate(inputs.get("image_grid_thw", ())):
            line = columns // merge + 1
            cells = torch.arange(rows // merge * line)
            # The tokens that enclose the picture count as text.
            inside, places = places[1 : len(cells) + 1], places[len(cells) + 2 :]
            positions[-3:, inside] = torch.stack([cells % line, cells // line, torch.full_like(cells, picture)])
        return positions


class HunYuanTorchModel(TorchModel):
    configs: HunYuanConfigs

    def build(self) -> Any:
        model = super().build()
        if self.configs.is_tencents:
            interpolate_as_tencent(model.model.vision_tower.embeddings)
        return model

    def image_features(self, inputs: Inputs) -> Tensor:
        tower = self.module.model.vision_tower
        features: Tensor = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output[0]
        return features


class HunYuanFeeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        grids = inputs["image_grid_thw"]
        features = [
            graphs.run("vision_embeddings", pixel_values=patches.unflatten(0, grid[1:].tolist()))[0]
            for patches, grid in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True)
        ]
        return torch.cat(features)


class HunYuanExporter(Exporter):
    configs: HunYuanConfigs

    def export_vision(self, model: TorchModel, out_dir: Path) -> None:
        vision = self.configs.vision
        merge = vision.spatial_merge_size
        example = {"pixel_values": torch.zeros(2 * merge, 3 * merge, vision.num_channels * vision.patch_size**2)}
        tower = AnySizeTower(model.module.model.vision_tower, added_tenths=int(self.configs.is_tencents))
        tracing.export_module(tower, out_dir, "vision_embeddings", example, {"pixel_values": [0, 1]})

    def export_language(self, model: TorchModel, out_dir: Path) -> None:
        # Qwen3's cache, too, has heads of a width that the config gives.
        tracing.export_language(model.decoder, model.head, out_dir, like="qwen3", position_axes=self.configs.axes)


class HunYuanVl(Family):
    name = "hunyuan_vl"
    configs_class = HunYuanConfigs
    prompter_class = HunYuanPrompter
    torch_model_class = HunYuanTorchModel
    exporter_class = HunYuanExporter
    feeder_class = HunYuanFeeder
