"""Prompts and their answers, packed into one row of tokens with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmfarm_engine.models.attention import Visibility, decoder_attention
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
    is_image: Tensor

    @property
    def lengths(self) -> list[int]:
        """The tokens of each prompt with its answers."""
        return list(map(sum, self.parts))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, sees: Visibility) -> Tensor:
        contexts, start = [], 0
        for prompt, *answers in self.parts:
            shared = slice(start, start + prompt)
            queries, keys, values = (part[:, :, shared] for part in (query, key, value))
            contexts.append(decoder_attention(queries, keys, values, scale, sees, self.is_image[shared]))
            start += prompt
            for length in filter(None, answers):
                own = slice(start, start + length)
                keys, values = (torch.cat([part[:, :, shared], part[:, :, own]], dim=2) for part in (key, value))
                contexts.append(decoder_attention(query[:, :, own], keys, values, scale, sees))
                start += length
        return torch.cat([context.transpose(1, 2) for context in contexts], dim=1).transpose(1, 2)

    def recur(self, layer: int, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        assert len(self.parts) == 1 and len(self.parts[0]) <= 2, "a recurrent layer takes one sequence at a time"
        return forward(hidden)


@dataclass(frozen=True)
class Batch:
    layout: Layout
    embeds: Tensor
    layer_inputs: Tensor
    """[n, tokens, hidden], added to the outputs of the first n layers."""


def pack_sequences(prompts: Sequence[Prompt], answers: Sequence[Sequence[Tensor]]) -> Batch:
    """`answers` has, for each prompt, the embeddings [tokens, hidden] that follow it in each of its answers."""
    embeds, positions, parts, predicts, is_image = [], [], [], [], []
    for prompt, continuations in zip(prompts, answers, strict=True):
        sizes = [len(prompt), *map(len, continuations)]
        embeds += [prompt.embeds, *continuations]
        positions += [prompt.positions, *(prompt.positions[:, -1:] + 1 + torch.arange(size) for size in sizes[1:])]
        parts.append(sizes)
        predicts.append(torch.arange(sum(sizes)) >= len(prompt) - 1)
        is_image += [prompt.is_image, torch.zeros(sum(sizes[1:]), dtype=torch.bool)]
    packed = torch.cat(embeds)
    layout = Layout(torch.cat(positions, dim=1), parts, torch.cat(predicts), torch.cat(is_image))
    depth = max((len(prompt.layer_inputs) for prompt in prompts if prompt.layer_inputs is not None), default=0)
    layer_inputs = packed.new_zeros(depth, *packed.shape)
    for prompt, span in zip(prompts, layer_inputs.split(layout.lengths, dim=1), strict=True):
        if prompt.layer_inputs is not None:
            span[:, : len(prompt)] = prompt.layer_inputs
    return Batch(layout, packed, layer_inputs)
