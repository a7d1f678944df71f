"""A prompt as a language graph takes it, worked out from the graph's own inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import openvino as ov
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmfarm_engine.prompt import Prompt

Feed = dict[str, NDArray[Any]]


def language_inputs(graph: ov.Model, prompt: Prompt, past: int = 0) -> Feed:
    """The inputs for one sequence, of which the graph has already seen `past` tokens.

    A paged graph has no batch axis and takes several sequences end to end. Its cache inputs are the caller's to add.
    """
    ports = {name: port for port in graph.inputs for name in port.get_names()}
    paged = "past_lens" in ports
    token_shape = (len(prompt),) if paged else (1, len(prompt))
    feed: Feed = {
        "inputs_embeds": prompt.embeds.numpy().reshape(*token_shape, -1),
        "attention_mask": np.ones((1, past + len(prompt)), np.int64),
        "beam_idx": np.zeros(1, np.int32),
    }
    if "position_ids" in ports:
        feed["position_ids"] = _positions(ports["position_ids"].get_partial_shape(), prompt, token_shape)
    if "deepstack_visual_embeds" in ports:
        feed["visual_pos_masks"] = prompt.is_image.numpy().reshape((-1, 1) if paged else (1, -1))
        if prompt.layer_inputs is not None and prompt.is_image.any():
            feed["deepstack_visual_embeds"] = prompt.layer_inputs[:, prompt.is_image].numpy()
        else:
            shape = (deepstack_depth(graph), max(1, int(prompt.is_image.sum())), prompt.embeds.shape[1])
            feed["deepstack_visual_embeds"] = np.zeros(shape, np.float32)
    return {name: np.ascontiguousarray(value) for name, value in feed.items() if name in ports}


def deepstack_depth(graph: ov.Model) -> int:
    port = graph.input("deepstack_visual_embeds")
    depth = port.get_partial_shape()[0]
    return int(depth.get_length() if depth.is_static else len(port.get_target_inputs()))


def _positions(shape: ov.PartialShape, prompt: Prompt, token_shape: tuple[int, ...]) -> NDArray[Any]:
    positions = prompt.positions.numpy()
    if len(shape) == len(token_shape):
        # For a prompt of several axes this fails, as it should: the graph has lost them.
        return positions.reshape(token_shape)
    axes = shape[0].get_length() if shape[0].is_static else len(positions)
    return np.broadcast_to(positions, (axes, len(prompt))).reshape(axes, *token_shape)


def continuation(prompt: Prompt, embeds: Tensor) -> Prompt:
    """The text tokens that come straight after a prompt."""
    positions = prompt.positions[:, -1:] + torch.arange(1, len(embeds) + 1)
    return Prompt(embeds, positions, torch.zeros(len(embeds), dtype=torch.bool))


def end_to_end(prompts: Sequence[Prompt]) -> Prompt:
    stacked = next((prompt.layer_inputs for prompt in prompts if prompt.layer_inputs is not None), None)
    layer_inputs = None
    if stacked is not None:
        parts = [
            torch.zeros(len(stacked), *prompt.embeds.shape) if prompt.layer_inputs is None else prompt.layer_inputs
            for prompt in prompts
        ]
        layer_inputs = torch.cat(parts, dim=1)
    return Prompt(
        torch.cat([prompt.embeds for prompt in prompts]),
        torch.cat([prompt.positions for prompt in prompts], dim=1),
        torch.cat([prompt.is_image for prompt in prompts]),
        layer_inputs,
    )
