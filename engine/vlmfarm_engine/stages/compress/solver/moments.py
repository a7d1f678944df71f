"""The sums over calibration tokens that a layer's solution needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmfarm_engine.models.matmul import matmul

_STRIPS = 8


@dataclass(frozen=True)
class TokenBatch:
    """A projection's inputs X [tokens, inputs], its targets Y [tokens, targets], and each token's weight w."""

    inputs: Tensor
    targets: Tensor
    weights: Tensor

    def by_sample(self, lengths: list[int], most: int) -> list[TokenBatch]:
        """Up to `most` of each sample's tokens that have a weight, evenly spread."""
        spans = (span[self.weights[span] > 0] for span in torch.arange(len(self.weights)).split(lengths))
        kept = (span[:: -(-len(span) // most)] for span in spans)
        return [TokenBatch(self.inputs[rows], self.targets[rows], self.weights[rows]) for rows in kept]


class Moments:
    """`gram` [inputs, inputs] is Xᵀ diag(w) X, `cross` [inputs, targets] is Xᵀ diag(w) Y, and `tokens` is Σw."""

    def __init__(self, inputs: int, targets: int) -> None:
        self._gram = torch.zeros(inputs, inputs)
        self._strip = max(96, -(-inputs // _STRIPS))
        self.cross = torch.zeros(inputs, targets)
        self.tokens = 0.0

    def accumulate(self, tokens: TokenBatch) -> None:
        roots = tokens.weights.sqrt()[:, None]
        inputs = tokens.inputs * roots
        # The Hessian is symmetric, so only the strips of its upper half are summed.
        for start in range(0, inputs.shape[1], self._strip):
            strip = slice(start, start + self._strip)
            matmul(inputs[:, strip].T, inputs[:, start:], add_to=self._gram[strip, start:])
        matmul(inputs.T, tokens.targets * roots, add_to=self.cross)
        self.tokens += float(tokens.weights.sum())

    @property
    def gram(self) -> Tensor:
        for stop in range(self._strip, len(self._gram), self._strip):
            self._gram[stop:, stop - self._strip : stop] = self._gram[stop - self._strip : stop, stop:].T
        return self._gram

    def take_gram(self) -> Tensor:
        """Hands the matrix over, so that its memory goes as soon as the caller is done with it."""
        gram, self._gram = self.gram, torch.empty(0)
        return gram
