"""The sums over calibration tokens that a layer's solution needs."""

import torch
from torch import Tensor

from vlmfarm_engine.products import product

_STRIPS = 8


class Moments:
    """`gram` is the Hessian Xᵀ diag(w) X, and `cross` is Xᵀ diag(w) Y."""

    def __init__(self, inputs: int, targets: int) -> None:
        self._gram = torch.zeros(inputs, inputs)
        self._strip = max(96, -(-inputs // _STRIPS))
        self.cross = torch.zeros(inputs, targets)
        self.tokens = 0.0

    def add(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        roots = weights.sqrt()[:, None]
        inputs = inputs * roots
        # The Hessian is symmetric, so only the strips of its upper half are summed.
        for start in range(0, inputs.shape[1], self._strip):
            strip = slice(start, start + self._strip)
            product(inputs[:, strip].T, inputs[:, start:], add_to=self._gram[strip, start:])
        product(inputs.T, targets * roots, add_to=self.cross)
        self.tokens += float(weights.sum())

    def take_gram(self) -> Tensor:
        """Hands the matrix over, so that its memory goes as soon as the caller is done with it."""
        gram, self._gram = self._gram, torch.empty(0)
        for stop in range(self._strip, len(gram), self._strip):
            gram[stop:, stop - self._strip : stop] = gram[stop - self._strip : stop, stop:].T
        return gram
