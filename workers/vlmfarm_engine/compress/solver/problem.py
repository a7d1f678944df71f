"""The weights that best give the float model's outputs from the compressed model's inputs, and their integers."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmfarm_engine.compress.solver.channels import channel_scales, refining_scales
from vlmfarm_engine.compress.solver.moments import Moments
from vlmfarm_engine.compress.solver.quantized import Grid, Quantized, pack
from vlmfarm_engine.compress.solver.rounding import round_with_feedback
from vlmfarm_engine.products import product

_DAMPING = 0.35
_SLICE = 2**24
"""Weights solved at a time. Rows are independent, so this bounds memory and changes nothing else."""
_ENERGY_ROWS = 64


class Problem:
    """The damped Hessian of one input, factorised once for all the projections that read it.

    Inside, inputs are scaled by channel and sorted by rising energy, and matrices are [inputs, outputs].
    """

    def __init__(
        self, moments: Moments, weights: Sequence[Tensor], carriers: Tensor | None = None, beams: int = 1
    ) -> None:
        self._beams = beams
        gram = moments.take_gram().div_(moments.tokens)
        width = len(gram)
        carriers = torch.arange(width) if carriers is None else carriers
        self.scales = channel_scales(weights, gram.diagonal(), carriers)
        energy = gram.div_(self.scales).div_(self.scales[:, None]).diagonal().clone()
        # The fewer tokens there are to an input, the less the Hessian can be trusted. Any Hessian becomes definite.
        typical = float(energy.median()) or float(energy.mean()) or 1.0
        damping = _DAMPING * math.sqrt(width / moments.tokens) * (energy + typical)
        gram.diagonal().add_(damping)
        self._order = energy.argsort(stable=True)
        gram = gram[self._order]
        gram = gram.index_select(1, self._order)
        self._factor = torch.linalg.cholesky(gram.T).T.contiguous()
        # Scaling an input scales its column of the factor, so nothing is factorised again.
        refined = refining_scales(weights, self.scales, self._factor.diagonal()[self._order.argsort()], carriers)
        self._factor /= refined[self._order]
        self.scales *= refined
        self._damping = (damping / refined.square())[self._order, None]
        self._cross = moments.cross[self._order].div_(moments.tokens * self.scales[self._order, None])

    def solve_readers(self, weights: Sequence[Tensor], grids: Sequence[Grid]) -> list[Quantized]:
        """The moments' targets are the float stream's inputs less the compressed stream's."""
        drift = self._divide(self._cross[:, self._order] / self.scales[self._order])
        return [
            self._solve(weight, grid, lambda original, _: product(drift, original, add_to=original.clone()))
            for weight, grid in zip(weights, grids, strict=True)
        ]

    def solve_writer(self, weight: Tensor, grid: Grid) -> Quantized:
        """The moments' targets are the outputs that would bring the compressed stream back to the float one."""
        return self._solve(
            weight, grid, lambda original, rows: self._divide(self._cross[:, rows] + self._damping * original)
        )

    def _divide(self, matrix: Tensor) -> Tensor:
        """By the damped Hessian."""
        half = torch.linalg.solve_triangular(self._factor.T, matrix, upper=False)
        result: Tensor = torch.linalg.solve_triangular(self._factor, half, upper=True)
        return result.contiguous()

    def _solve(self, weight: Tensor, grid: Grid, fit: Callable[[Tensor, slice], Tensor]) -> Quantized:
        step = max(1, _SLICE // weight.shape[1])
        slices = [slice(start, start + step) for start in range(0, len(weight), step)]
        parts = [
            round_with_feedback(fit(self._arranged(weight[rows]), rows), self._factor, self._order, grid, self._beams)
            for rows in slices
        ]
        codes, scales, zero_points, losses = (torch.cat(part) for part in zip(*parts, strict=True))
        outputs = self._factor @ self._arranged(weight[:: max(1, len(weight) // _ENERGY_ROWS)])
        return Quantized(
            packed=pack(codes, grid),
            scales=scales,
            zero_points=zero_points,
            input_scales=self.scales.clone(),
            output_scales=torch.ones(len(weight)),
            row_losses=losses,
            energy=outputs.square().sum(0).mean(),
        )

    def _arranged(self, weight: Tensor) -> Tensor:
        return (weight * self.scales).T.contiguous()[self._order]
