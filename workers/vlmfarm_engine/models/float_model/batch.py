"""Prompts and their answers, packed into one row of tokens with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmfarm_engine.models.attention import attention
from vlmfarm_engine.models.prompt import Prompt


@dataclass(frozen=True)
class Layout:
    """Which tokens see which. A prompt stands once, and each of its answers sees it and itself alone."""

    positions: Tensor
    """[axes, tokens]."""
    parts: list[list[int]]
    """For each prompt, its own number of tokens and then that of each of its answers."""
    predicts: Tensor
    """bool [tokens]: the tokens whose logits give an answer's token."""

    @property
    def lengths(self) -> list[int]:
        """The tokens of each prompt with its answers."""
        return list(map(sum, self.parts))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Takes and gives [1, heads, tokens, head size]."""
        contexts, start = [], 0
        for prompt, *answers in self.parts:
            shared = slice(start, start + prompt)
            contexts.append(attention(query[:, :, shared], key[:, :, shared], value[:, :, shared], scale, True))
            start += prompt
            for length in filter(None, answers):
                own = slice(start, start + length)
                keys, values = (torch.cat([part[:, :, shared], part[:, :, own]], dim=2) for part in (key, value))
                contexts.append(attention(query[:, :, own], keys, values, scale, True))
                start += length
        return torch.cat([context.transpose(1, 2) for context in contexts], dim=1).transpose(1, 2)


@dataclass(frozen=True)
class Batch:
    layout: Layout
    embeds: Tensor
    is_image: Tensor
    layer_inputs: Tensor
    """[n, tokens, hidden], added to the outputs of the first n layers."""


def pack_sequences(prompts: Sequence[Prompt], answers: Sequence[Sequence[Tensor]]) -> Batch:
    """`answers` has, for each prompt, the embeddings [tokens, hidden] that follow it in each of its answers."""
    embeds, positions, parts, predicts, is_image, lengths = [], [], [], [], [], []
    for prompt, continuations in zip(prompts, answers, strict=True):
        sizes = [len(prompt), *map(len, continuations)]
        lengths.append(sum(sizes))
        embeds += [prompt.embeds, *continuations]
        positions += [prompt.positions, *(prompt.positions[:, -1:] + 1 + torch.arange(size) for size in sizes[1:])]
        parts.append(sizes)
        predicts.append(torch.arange(lengths[-1]) >= len(prompt) - 1)
        is_image += [prompt.is_image, torch.zeros(lengths[-1] - len(prompt), dtype=torch.bool)]
    packed = torch.cat(embeds)
    depth = max((len(prompt.layer_inputs) for prompt in prompts if prompt.layer_inputs is not None), default=0)
    layer_inputs = packed.new_zeros(depth, *packed.shape)
    for prompt, span in zip(prompts, layer_inputs.split(lengths, dim=1), strict=True):
        if prompt.layer_inputs is not None:
            span[:, : len(prompt)] = prompt.layer_inputs
    layout = Layout(torch.cat(positions, dim=1), parts, torch.cat(predicts))
    return Batch(layout, packed, torch.cat(is_image), layer_inputs)
