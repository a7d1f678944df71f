"""From calibration tokens to solved projections."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from vlmfarm_engine.stages.compress.solver.moments import Moments, TokenBatch
from vlmfarm_engine.stages.compress.solver.problem import LayerProblem, regularize
from vlmfarm_engine.stages.compress.solver.quantized import Grid, Quantized

_TRIAL_TOKENS = 160
"""Of each held-out sample."""

Tokens = Callable[[int], TokenBatch]
"""Gives the tokens of the batch with this index."""


@dataclass(frozen=True)
class Fitter:
    """Held-out batches are used first to choose the regularization, and only then fitted."""

    fitted: Sequence[int]
    held_out: dict[int, list[int]]
    """With the number of tokens of each sample."""
    beams: int

    def solve_shared_input(
        self, tokens: Tokens, weights: list[Tensor], grids: list[Grid], shared_scales: Tensor | None = None
    ) -> list[Quantized]:
        """The targets are the float model's inputs less the compressed model's."""
        return self._problem(tokens, weights, grids, shared_scales, False).solve_input_projections(weights, grids)

    def solve_for_outputs(self, tokens: Tokens, weight: Tensor, grid: Grid, source_rows: Tensor | None) -> Quantized:
        """The targets are the outputs that are wanted."""
        return self._problem(tokens, [weight], [grid], source_rows, True).solve_output_projection(weight, grid)

    def _problem(
        self, tokens: Tokens, weights: list[Tensor], grids: list[Grid], source_rows: Tensor | None, outputs: bool
    ) -> LayerProblem:
        rows, columns = weights[0].shape
        moments = Moments(columns, rows if outputs else columns)
        for index in self.fitted:
            moments.accumulate(tokens(index))
        trials = [
            own for index, sizes in self.held_out.items() for own in tokens(index).by_sample(sizes, _TRIAL_TOKENS)
        ]
        regularization = regularize(moments, trials, weights, grids, source_rows, outputs)
        for index in self.held_out:
            moments.accumulate(tokens(index))
        return LayerProblem(moments, weights, regularization, source_rows, self.beams)
