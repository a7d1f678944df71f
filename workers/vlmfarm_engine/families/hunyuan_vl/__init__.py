"""HunYuan-VL: pictures at their own size, and positions of three or four axes (XD-RoPE)."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import HunYuanVLImageProcessor, HunYuanVLProcessor, TokenizersBackend

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.families import tracing
from vlmfarm_engine.families.base import Family, Inputs
from vlmfarm_engine.families.graphs import Graphs
from vlmfarm_engine.families.hunyuan_vl.vision import AnySizeTower


class HunYuanVl(Family):
    name = "hunyuan_vl"
    served_by_genai = False
    keeps_picture_size = True

    @property
    def axes(self) -> int:
        """Position, column, row and picture. With three, the first is left out."""
        axes = len(self.text_config.rope_parameters.get("mrope_section") or ())
        if axes not in (3, 4):
            raise VlmfarmError(ErrorCode.INVALID_MODEL, "config.json needs an xdrope_section of three or four numbers.")
        return axes

    def load_processor(self) -> Any:
        tokenizer = TokenizersBackend.from_pretrained(self.folder)
        if not hasattr(tokenizer, "image_start_token"):  # saved before transformers had the model
            ids = {
                "image_token": self.image_token_id,
                "image_start_token": getattr(self.config, "image_start_token_id", self.config.im_start_id),
                "image_end_token": getattr(self.config, "image_end_token_id", self.config.im_end_id),
            }
            names = {role: tokenizer.convert_ids_to_tokens(token) for role, token in ids.items()}
            tokenizer = TokenizersBackend.from_pretrained(self.folder, **names)
        template = HunYuanVLProcessor.get_processor_dict(self.folder)[0].get("chat_template")
        return HunYuanVLProcessor(HunYuanVLImageProcessor.from_pretrained(self.folder), tokenizer, template)

    def chat_prompt(self, content: list[dict[str, str]]) -> str:
        """The first published template leaves out the tokens around a picture, which the processor insists on."""
        bare = self.processor.image_token
        wrapped = self.processor.image_start_token + bare + self.processor.image_end_token
        return super().chat_prompt(content).replace(wrapped, bare).replace(bare, wrapped)

    def positions(self, inputs: Inputs) -> Tensor:
        ids = inputs["input_ids"][0]
        positions = torch.arange(len(ids)).repeat(self.axes, 1)
        places = (ids == self.image_token_id).nonzero()[:, 0]
        merge = self.config.vision_config.spatial_merge_size
        for picture, (_, rows, columns) in enumerate(inputs.get("image_grid_thw", ())):
            line = columns // merge + 1
            cells = torch.arange(rows // merge * line)
            # The tokens that enclose the picture count as text.
            inside, places = places[1 : len(cells) + 1], places[len(cells) + 2 :]
            positions[-3:, inside] = torch.stack([cells % line, cells // line, torch.full_like(cells, picture)])
        return positions

    def image_features(self, model: Any, inputs: Inputs) -> Tensor:
        tower = model.model.vision_tower
        features: Tensor = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output[0]
        return features

    def graph_image_features(self, graphs: Graphs, inputs: Inputs) -> Tensor:
        grids = inputs["image_grid_thw"]
        features = [
            graphs.run("vision_embeddings", pixel_values=patches.unflatten(0, grid[1:].tolist()))[0]
            for patches, grid in zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, strict=True)
        ]
        return torch.cat(features)

    def export_vision(self, model: Any, out_dir: Path) -> None:
        vision = self.config.vision_config
        merge = vision.spatial_merge_size
        example = {"pixel_values": torch.zeros(2 * merge, 3 * merge, vision.num_channels * vision.patch_size**2)}
        tower = AnySizeTower(model.model.vision_tower)
        tracing.export_module(tower, out_dir, "vision_embeddings", example, {"pixel_values": [0, 1]})

    def export_language(self, model: Any, out_dir: Path) -> None:
        decoder = self.decoder(model)
        like = "qwen3"  # its cache, too, has heads of a width that the config gives
        tracing.export_text_embeddings(decoder.embed_tokens, decoder.config, out_dir, like)
        tracing.export_language(decoder, self.head(model), out_dir, like, self.axes)
