"""Qwen3-VL: learnt positions are interpolated over the grid, and DeepStack feeds the language model's first layers."""

import math

import numpy as np
import openvino as ov
from openvino import opset13 as ops
from torch import Tensor
from transformers import vision_utils

from vlmfarm_engine.models.families.base.feeder import Feed
from vlmfarm_engine.models.families.base.stock import StockExporter
from vlmfarm_engine.models.families.qwen_vl.family import Qwen2Feeder, Qwen2Vl
from vlmfarm_engine.models.graphs.compiled import CompiledGraphs, input_named
from vlmfarm_engine.models.prompt import Prompt

_DEEPSTACK, _MASK = "deepstack_visual_embeds", "visual_pos_masks"


class Qwen3Feeder(Qwen2Feeder):
    def merger_inputs(self, graphs: CompiledGraphs, patches: Tensor, grid: Tensor) -> dict[str, Tensor]:
        vision = self.configs.vision
        corners, shares = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            math.isqrt(vision.num_position_embeddings),
            align_corners=True,
            spatial_merge_size=vision.spatial_merge_size,
        )
        learnt = graphs.run("vision_embeddings_pos", input=corners.T)[0]
        return super().merger_inputs(graphs, patches + (learnt * shares.T[..., None]).sum(0), grid)

    def extra_language_inputs(self, graph: ov.Model, prompt: Prompt, paged: bool) -> Feed:
        if (port := input_named(graph, _DEEPSTACK)) is None:
            return {}
        if prompt.layer_inputs is not None and prompt.is_image.any():
            features = prompt.layer_inputs[:, prompt.is_image].numpy()
        else:
            depth = port.get_partial_shape()[0]
            layers = depth.get_length() if depth.is_static else len(port.get_target_inputs())
            features = np.zeros((layers, max(1, int(prompt.is_image.sum())), prompt.embeds.shape[1]), np.float32)
        return {_DEEPSTACK: features, _MASK: prompt.is_image.numpy().reshape((-1, 1) if paged else (1, -1))}


class Qwen3Exporter(StockExporter):
    def fix_graph(self, graph: ov.Model) -> None:
        """For a prompt without a picture GenAI's SDPA back end marks one token only. Spread that over the prompt."""
        if port := input_named(graph, _MASK):
            consumers = port.target_inputs
            shape = ops.gather(ops.shape_of(graph.input("inputs_embeds")), [0, 1], 0)
            spread = ops.broadcast(ops.reshape(port, [-1], False), ops.reduce_prod(shape, 0, keep_dims=True))
            mask = ops.reshape(spread, shape, False)
            for consumer in consumers:
                consumer.replace_source_output(mask.output(0))


class Qwen3Vl(Qwen2Vl):
    name = "qwen3_vl"
    exporter_class = Qwen3Exporter
    feeder_class = Qwen3Feeder
