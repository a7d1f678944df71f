"""Answers to many prompts at once, from any runtime that can take a decoding step."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from vlmfarm_engine.models.batching import KV_CACHE_BYTES, split_by_total
from vlmfarm_engine.models.prompt import Prompt


class Stepper(Protocol):
    """Decodes a batch of answers. Answer n of prompt p is row `p * count + n`."""

    def cache_bytes(self, tokens: int) -> int:
        """What a sequence of this length takes."""

    def prefill(self, prompts: Sequence[Prompt], count: int, max_tokens: int) -> Tensor:
        """Starts a new batch. Gives the logits [prompts, vocabulary] that follow each prompt."""

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        """Adds a token to each of these answers. Gives the logits [rows, vocabulary] that follow."""

    def settle(self, row: int, wrong: int) -> None:
        """Takes back an answer's last `wrong` tokens, all added since it was last settled. The others stay for good."""


def generate(
    stepper: Stepper,
    prompts: Sequence[Prompt],
    limits: Sequence[int],
    end_tokens: Collection[int],
    count: int = 1,
    temperature: float = 0,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[list[int]]:
    """`count` answers to each prompt in turn, of up to its limit of tokens, each with its end token if it came to one.

    Temperature 0 is greedy. The same arguments give the same answers.
    """
    sizes = [count * stepper.cache_bytes(len(prompt) + max(limits)) for prompt in prompts]
    answers: list[list[int]] = [[] for _ in range(count * len(prompts))]
    random = torch.Generator().manual_seed(0)
    for batch in split_by_total(sizes, KV_CACHE_BYTES):
        own, longest = answers[count * batch.start : count * batch.stop], max(limits[batch])
        logits = stepper.prefill(prompts[batch], count, longest).repeat_interleave(count, dim=0)
        rows = list(range(len(own)))
        for length in range(1, longest + 1):
            for row, token in zip(rows, _choose(logits, temperature, random).tolist(), strict=True):
                own[row].append(token)
            on_progress((batch.start + (batch.stop - batch.start) * length / longest) / len(prompts))
            rows = [row for row in rows if own[row][-1] not in end_tokens and length < limits[batch][row // count]]
            if not rows:
                break
            logits = stepper.step(rows, [own[row][-1] for row in rows])
    return answers


def _choose(logits: Tensor, temperature: float, random: torch.Generator) -> Tensor:
    if not temperature:
        return torch.from_numpy(logits.numpy().argmax(-1))  # NumPy's is several times as fast.
    # One draw for each row; torch.multinomial draws once for each word of the vocabulary.
    cumulative = (logits / temperature).softmax(-1).cumsum_(-1)
    draws = torch.rand(len(logits), 1, generator=random) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws)[:, 0].clamp_max(logits.shape[-1] - 1)
