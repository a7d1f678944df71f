"""LLaVA-NeXT: an overview and a grid of views, without the padding and with a newline after each row of patches."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image, Resampling
from torch import Tensor
from transformers.models.llava_next.modeling_llava_next import LlavaNextModel, image_size_to_num_patches

from vlmfarm_engine.families.base import Inputs
from vlmfarm_engine.families.llava import Llava


class LlavaNext(Llava):
    name = "llava_next"

    def process(self, text: str, pictures: list[Image], image_tokens: int | None) -> Inputs:
        if image_tokens is not None:
            pictures = [self._shrunk(picture, image_tokens // len(pictures)) for picture in pictures]
        return super().process(text, pictures, None)

    def _shrunk(self, picture: Image, image_tokens: int) -> Image:
        """The model itself picks the grid from the picture's size, so only a smaller picture gets fewer views."""
        side = self.config.vision_config.image_size
        longest = min(max(picture.size), max(map(max, self.config.image_grid_pinpoints)))
        sizes = [picture.size]
        for edge in range(longest // side * side, 0, -side):
            width, height = (max(1, length * edge // max(picture.size)) for length in picture.size)
            sizes.append((width, height))
        tokens = self.processor._get_num_multimodal_tokens([size[::-1] for size in sizes]).num_image_tokens
        allowed = max(image_tokens, min(tokens))
        size = next(size for size, count in zip(sizes, tokens, strict=True) if count <= allowed)
        return picture.resize(size, Resampling.BICUBIC)

    def views(self, inputs: Inputs) -> Tensor:
        padded = zip(inputs["pixel_values"], self._view_counts(inputs), strict=True)
        return torch.cat([views[:count] for views, count in padded])

    def arrange(self, features: Tensor, inputs: Inputs, model: Any | None) -> Tensor:
        newline = torch.tensor(self.config.image_newline) if model is None else model.model.image_newline
        pictures, _ = LlavaNextModel.pack_image_features(
            self,  # it needs only `config`
            torch.split(features, self._view_counts(inputs)),
            inputs["image_sizes"],
            self.config.vision_feature_select_strategy,
            newline,
        )
        return torch.cat(pictures)

    def export_config(self, model: Any, out_dir: Path) -> None:
        self.config.image_newline = model.model.image_newline.tolist()  # where the runtimes look for it
        super().export_config(model, out_dir)

    def _view_counts(self, inputs: Inputs) -> list[int]:
        grids, side = self.config.image_grid_pinpoints, self.config.vision_config.image_size
        return [image_size_to_num_patches(size, grids, side) for size in inputs["image_sizes"]]
