"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: pictures at their own size, and positions of three axes (time, row, column)."""

import math
from pathlib import Path
from typing import Any, ClassVar

import openvino as ov
import torch
from openvino import opset13 as ops
from optimum.exporters.openvino import model_configs
from torch import Tensor
from transformers import vision_utils
from transformers.models.qwen2_vl.modeling_qwen2_vl import VisionRotaryEmbedding

from vlmfarm_engine.families import tracing
from vlmfarm_engine.families.base import Family, Inputs
from vlmfarm_engine.families.graphs import Graphs, input_named


class Qwen2Vl(Family):
    name = "qwen2_vl"
    served_by_genai = True
    keeps_picture_size = True
    # The graphs take up to two masks of patches by patches: 0.27 GB each at this limit, and 17 GB at the published one.
    default_picture_tokens = 2048
    optimum_config: ClassVar[Any] = model_configs.Qwen2VLOpenVINOConfig

    def positions(self, inputs: Inputs) -> Tensor:
        is_image = inputs["input_ids"][0] == self.image_token_id
        grids = iter(inputs.get("image_grid_thw", ()))
        spans, start = [], 0
        for is_picture, length in zip(*is_image.unique_consecutive(return_counts=True), strict=True):
            if is_picture:
                rows, columns = (next(grids)[1:] // self.config.vision_config.spatial_merge_size).tolist()
                span = torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).T
            else:
                span = torch.arange(length).expand(3, -1)
            spans.append(span + start)
            start += int(span.max()) + 1
        return torch.cat(spans, dim=1)

    def image_features(self, model: Any, inputs: Inputs) -> Tensor:
        output = model.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        return _with_layer_inputs(output.pooler_output, output.get("deepstack_features", ()))

    def graph_image_features(self, graphs: Graphs, inputs: Inputs) -> Tensor:
        grids, features = inputs["image_grid_thw"], []
        for pixels, grid in zip(inputs["pixel_values"].split(grids.prod(-1).tolist()), grids.split(1), strict=True):
            patches = graphs.run("vision_embeddings", hidden_states=pixels)[0]
            merged, *deepstack = graphs.run("vision_embeddings_merger", **self.merger_inputs(graphs, patches, grid))
            features.append(_with_layer_inputs(merged, deepstack[0] if deepstack else ()))
        return torch.cat(features, dim=-2)

    def merger_inputs(self, graphs: Graphs, patches: Tensor, grid: Tensor) -> dict[str, Tensor]:
        """For one picture, whose `grid` is [[1, rows, columns]] in patches."""
        vision = self.config.vision_config
        rotary = VisionRotaryEmbedding(patches.shape[-1] // vision.num_heads // 2)
        return {
            "hidden_states": patches,
            "attention_mask": torch.zeros(1, len(patches), len(patches)),
            "rotary_pos_emb": rotary(vision_utils.get_vision_position_ids(grid, vision.spatial_merge_size)),
        }

    def export_vision(self, model: Any, out_dir: Path) -> None:
        parts = self.optimum_config.SUPPORTED_BEHAVIORS
        self._export_parts(model, out_dir, [part for part in parts if part.startswith("vision")])

    def export_language(self, model: Any, out_dir: Path) -> None:
        self._export_parts(model, out_dir, ["text_embeddings", "language"])

    def _export_parts(self, model: Any, out_dir: Path, parts: list[str]) -> None:
        whole = self.optimum_config(model.config, task="image-text-to-text")
        for part in parts:
            module = whole.get_model_for_behavior(model, part)
            tracing.export_part(module, whole.with_behavior(part), out_dir, part, self.mend)


class Qwen25Vl(Qwen2Vl):
    """Most layers of the vision tower attend within windows."""

    name = "qwen2_5_vl"
    optimum_config = model_configs.Qwen2_5_VLOpenVINOConfig

    def merger_inputs(self, graphs: Graphs, patches: Tensor, grid: Tensor) -> dict[str, Tensor]:
        vision = self.config.vision_config
        order, bounds = vision_utils.get_vision_window_index(
            grid, vision.spatial_merge_size, vision.window_size, vision.patch_size
        )
        window = torch.repeat_interleave(bounds.diff().long())
        mask = torch.where(window[None, :, None] == window, 0.0, -math.inf)
        return super().merger_inputs(graphs, patches, grid) | {"window_index": order, "window_attention_mask": mask}


class Qwen3Vl(Qwen2Vl):
    """Learnt positions are interpolated over the grid, and DeepStack feeds the language model's first layers."""

    name = "qwen3_vl"
    optimum_config = model_configs.Qwen3VLOpenVINOConfig

    def merger_inputs(self, graphs: Graphs, patches: Tensor, grid: Tensor) -> dict[str, Tensor]:
        vision = self.config.vision_config
        corners, shares = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            math.isqrt(vision.num_position_embeddings),
            align_corners=True,
            spatial_merge_size=vision.spatial_merge_size,
        )
        learnt = graphs.run("vision_embeddings_pos", input=corners.T)[0]
        return super().merger_inputs(graphs, patches + (learnt * shares.T[..., None]).sum(0), grid)

    def mend(self, graph: ov.Model) -> None:
        """For a prompt without a picture GenAI's SDPA back end marks one token only. Spread that over the prompt."""
        if port := input_named(graph, "visual_pos_masks"):
            consumers = port.target_inputs
            shape = ops.gather(ops.shape_of(graph.input("inputs_embeds")), [0, 1], 0)
            spread = ops.broadcast(ops.reshape(port, [-1], False), ops.reduce_prod(shape, 0, keep_dims=True))
            mask = ops.reshape(spread, shape, False)
            for consumer in consumers:
                consumer.replace_source_output(mask.output(0))


def _with_layer_inputs(features: Tensor, deepstack: Any) -> Tensor:
    return torch.stack([features, *deepstack]) if len(deepstack) else features
