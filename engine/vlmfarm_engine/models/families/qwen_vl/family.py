"""Qwen2-VL and Qwen2.5-VL: pictures at their own size, and positions of three axes (time, row, column)."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import vision_utils
from transformers.models.qwen2_vl.modeling_qwen2_vl import VisionRotaryEmbedding

from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.families.base.feeder import GraphFeeder
from vlmfarm_engine.models.families.base.prompter import Inputs, Prompter
from vlmfarm_engine.models.families.base.stock import StockExporter
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs


class QwenPrompter(Prompter):
    keeps_picture_size = True
    # The graphs take up to two masks of patches by patches: 0.27 GB each at this limit, and 17 GB at the published one.
    default_picture_tokens = 2048
    markers = ("<|vision_start|>", "<|vision_end|>")

    @property
    def picture_marker(self) -> str:
        return f"<|vision_start|>{self.processor.image_token}<|vision_end|>"

    def positions(self, inputs: Inputs) -> Tensor:
        is_image = inputs["input_ids"][0] == self.image_token_id
        grids = iter(inputs.get("image_grid_thw", ()))
        spans, start = [], 0
        for is_picture, length in zip(*is_image.unique_consecutive(return_counts=True), strict=True):
            if is_picture:
                rows, columns = (next(grids)[1:] // self.configs.vision.spatial_merge_size).tolist()
                span = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).T
            else:
                span = torch.arange(length).expand(3, -1)
            spans.append(span + start)
            start += int(span.max()) + 1
        return torch.cat(spans, dim=1)


class QwenTorchModel(TorchModel):
    def image_features(self, inputs: Inputs) -> Tensor:
        output = self.module.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return _with_layer_inputs(output.pooler_output, output.get("deepstack_features", ()))


class Qwen2Feeder(GraphFeeder):
    def image_features(self, graphs: CompiledGraphs, inputs: Inputs) -> Tensor:
        grids, features = inputs["image_grid_thw"], []
        for pixels, grid in zip(inputs["pixel_values"].split(grids.prod(-1).tolist()), grids.split(1), strict=True):
            patches = graphs.run("vision_embeddings", hidden_states=pixels)[0]
            merged, *deepstack = graphs.run("vision_embeddings_merger", **self.merger_inputs(graphs, patches, grid))
            features.append(_with_layer_inputs(merged, deepstack[0] if deepstack else ()))
        return torch.cat(features, dim=-2)

    def merger_inputs(self, graphs: CompiledGraphs, patches: Tensor, grid: Tensor) -> dict[str, Tensor]:
        """For one picture, whose `grid` is [[1, rows, columns]] in patches."""
        vision = self.configs.vision
        rotary = VisionRotaryEmbedding(patches.shape[-1] // vision.num_heads // 2)
        return {
            "hidden_states": patches,
            "attention_mask": torch.zeros(1, len(patches), len(patches)),
            "rotary_pos_emb": rotary(vision_utils.get_vision_position_ids(grid, vision.spatial_merge_size)),
        }


class Qwen2Vl(Family):
    name = "qwen2_vl"
    prompter_class = QwenPrompter
    torch_model_class = QwenTorchModel
    exporter_class = StockExporter
    feeder_class = Qwen2Feeder


class Qwen25Feeder(Qwen2Feeder):
    """Most layers of the vision tower attend within windows."""

    def merger_inputs(self, graphs: CompiledGraphs, patches: Tensor, grid: Tensor) -> dict[str, Tensor]:
        vision = self.configs.vision
        order, bounds = vision_utils.get_vision_window_index(
            grid, vision.spatial_merge_size, vision.window_size, vision.patch_size
        )
        window = torch.repeat_interleave(bounds.diff().long())
        mask = torch.where(window[None, :, None] == window, 0.0, -math.inf)
        return super().merger_inputs(graphs, patches, grid) | {"window_index": order, "window_attention_mask": mask}


class Qwen25Vl(Qwen2Vl):
    name = "qwen2_5_vl"
    feeder_class = Qwen25Feeder


def _with_layer_inputs(features: Tensor, deepstack: Any) -> Tensor:
    return torch.stack([features, *deepstack]) if len(deepstack) else features
