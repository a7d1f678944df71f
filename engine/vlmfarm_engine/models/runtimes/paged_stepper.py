"""Decoding on a paged graph."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmfarm_engine.models.prompt import Prompt
from vlmfarm_engine.models.runtimes.decoders import PagedDecoder


class PagedStepper:
    """A `Stepper`. Several answers to one prompt share its prefill."""

    def __init__(self, decoder: PagedDecoder, embed_tokens: Callable[[list[int]], Tensor]) -> None:
        self._decoder, self._embed_tokens = decoder, embed_tokens
        self._positions = torch.empty(0)
        self._unsettled: dict[int, list[int]] = {}
        self.cache_bytes = decoder.cache_bytes
        self.prefill_seconds = 0.0
        """Of the last prompt that was read."""

    def prefill(self, prompts: Sequence[Prompt], count: int, max_tokens: int) -> Tensor:
        self._decoder.start(*(len(prompt) + max_tokens for prompt in prompts for _ in range(count)))
        self._unsettled, logits = defaultdict(list), []
        for first, prompt in zip(range(0, count * len(prompts), count), prompts, strict=True):
            start = time.perf_counter()
            logits.append(self._decoder.feed_batch({first: len(prompt)}, prompt)[0])
            self.prefill_seconds = time.perf_counter() - start
            for other in range(first + 1, first + count):
                self._decoder.copy_sequence(first, other)
        self._positions = torch.stack([prompt.positions[:, -1] for prompt in prompts], 1).repeat_interleave(count, 1)
        return torch.cat(logits)

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        self._positions[:, rows] += 1
        for row, token in zip(rows, tokens, strict=True):
            self._unsettled[row].append(token)
        added = Prompt(self._embed_tokens(tokens), self._positions[:, rows], torch.zeros(len(rows), dtype=torch.bool))
        return self._decoder.feed_batch(dict.fromkeys(rows, 1), added)[:, 0]

    def settle(self, row: int, wrong: int) -> None:
        added = self._unsettled.pop(row, [])
        self._positions[:, row] -= wrong
        if lost := self._decoder.rewind(row, wrong):
            positions = self._positions[:, row, None] + torch.arange(1 - lost, 1)
            again = Prompt(self._embed_tokens(added[:lost]), positions, torch.zeros(lost, dtype=torch.bool))
            self._decoder.feed_batch({row: lost}, again)
        self._decoder.checkpoint(row)
