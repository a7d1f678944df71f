"""Decoding in PyTorch. It is slower than OpenVINO's, but needs no copy of the weights in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from vlmfarm_engine.models.attention import attention
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.system.scratch import file_backed_zeros


@dataclass
class _Sequence:
    cache: Tensor
    """[layers, 2, 1, KV heads, capacity, head size]."""
    position: Tensor
    """[axes, 1], of its last token."""
    length: int
    states: list[Tensor]


class TorchStepper:
    """A `Stepper` for one answer to each prompt, with the KV cache in scratch files."""

    def __init__(self, decoder: FloatDecoder, scratch: Path) -> None:
        self._decoder, self._scratch = decoder, scratch
        self._sequences: list[_Sequence] = []
        attention = decoder.layers[0][0]
        self._head_size, key_width = attention.module.head_dim, len(attention.weight("k_proj"))
        self._heads = key_width // self._head_size
        self.token_bytes = 4 * len(decoder.layers) * 2 * key_width
        self.states: list[list[Tensor]] = []
        """For each answer so far, the residual stream that predicted each of its tokens."""

    def prefill(self, prompts: Sequence[Prompt], count: int, max_tokens: int) -> Tensor:
        assert count == 1
        self._sequences = []
        for prompt in prompts:
            shape = len(self._decoder.layers), 2, 1, self._heads, len(prompt) + max_tokens, self._head_size
            cache = file_backed_zeros(self._scratch, *shape)
            hidden = self._decoder.run(prompt.embeds, _Prefill(cache, prompt.positions), prompt.layer_inputs)
            self.states.append([hidden[-1].clone()])
            self._sequences.append(_Sequence(cache, prompt.positions[:, -1:], len(prompt), self.states[-1]))
        return self._decoder.logits(torch.stack([sequence.states[0] for sequence in self._sequences]))

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        sequences = [self._sequences[row] for row in rows]
        for sequence in sequences:
            sequence.position, sequence.length = sequence.position + 1, sequence.length + 1
        hidden = self._decoder.run(self._decoder.look_up(tokens), _Step(sequences))
        for sequence, state in zip(sequences, hidden, strict=True):
            sequence.states.append(state)
        return self._decoder.logits(hidden)


@dataclass(frozen=True)
class _Prefill:
    cache: Tensor
    positions: Tensor

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.cache[layer, :, :, :, : key.shape[2]] = torch.stack([key, value])
        return attention(query, key, value, scale, is_causal=True)


@dataclass(frozen=True)
class _Step:
    sequences: list[_Sequence]

    @property
    def positions(self) -> Tensor:
        return torch.cat([sequence.position for sequence in self.sequences], dim=1)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        contexts = []
        added = torch.stack([key, value]).unbind(3)
        for sequence, own_query, own_added in zip(self.sequences, query.unbind(2), added, strict=True):
            stored = sequence.cache[layer, :, :, :, : sequence.length]
            stored[:, :, :, -1] = own_added
            # Heads that share keys go in as further queries, so that the cache is read once.
            grouped = own_query.reshape(1, key.shape[1], -1, query.shape[3])
            contexts.append(
                scaled_dot_product_attention(grouped, stored[0], stored[1], scale=scale).reshape(own_query.shape)
            )
        return torch.stack(contexts, dim=2)
