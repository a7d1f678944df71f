"""Decoding on a paged graph."""

import time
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
        self.token_bytes = decoder.token_bytes
        self.prefill_seconds = 0.0
        """Of the last prompt that was read."""

    def prefill(self, prompts: Sequence[Prompt], count: int, max_tokens: int) -> Tensor:
        self._decoder.start(*(len(prompt) + max_tokens for prompt in prompts for _ in range(count)))
        logits = []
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
        added = Prompt(self._embed_tokens(tokens), self._positions[:, rows], torch.zeros(len(rows), dtype=torch.bool))
        return self._decoder.feed_batch(dict.fromkeys(rows, 1), added)[:, 0]

    def rewind(self, row: int, tokens: int) -> None:
        self._positions[:, row] -= tokens
        self._decoder.rewind(row, tokens)
