"""LLaVA-NeXT: an overview and a grid of views, without the padding and with a newline after each row of patches."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.llava_next.modeling_llava_next import LlavaNextModel, image_size_to_num_patches

from vlmfarm_engine.families.base import Inputs
from vlmfarm_engine.families.llava import Llava


class LlavaNext(Llava):
    name = "llava_next"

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
