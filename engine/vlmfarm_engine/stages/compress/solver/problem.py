"""Fits a layer to the float model's outputs, and rounds the fit.

With Y [tokens, m] the outputs that are wanted, ridge regression towards the original weights W gives

    W* = argmin over V of ‖X V - Y‖² + ‖√D (V - W)‖² = (H + D)⁻¹ (XᵀY + D W)

where sums over tokens are weighted means. What is rounded is W + s (W* - W), with s the fit strength.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vlmfarm_engine.models.matmul import matmul
from vlmfarm_engine.stages.compress.solver.channels import channel_scales, refining_scales
from vlmfarm_engine.stages.compress.solver.moments import Moments, TokenBatch
from vlmfarm_engine.stages.compress.solver.quantized import Grid, Quantized, pack_codes
from vlmfarm_engine.stages.compress.solver.regularization import Regularization, Trial, choose_regularization
from vlmfarm_engine.stages.compress.solver.rounding import round_with_feedback

_RIDGE = 0.35
_SLICE = 2**24
"""Weights solved at a time. Rows are independent, so this bounds memory and changes nothing else."""
_SAMPLED_ROWS = 64


def regularize(
    moments: Moments,
    held_out: Sequence[TokenBatch],
    weights: Sequence[Tensor],
    grids: Sequence[Grid],
    source_rows: Tensor | None = None,
    targets_are_outputs: bool = False,
) -> Regularization:
    """Chooses D and s for `solve_input_projections` or, if `targets_are_outputs`, for `solve_output_projection`.

    `held_out` has the tokens of each held-out sample, none of which may be in `moments`.
    """
    hessian, scales, order, ridge = _arranged_hessian(
        moments.gram / moments.tokens, moments.tokens, weights, source_rows
    )
    rows = [slice(None, None, max(1, len(weight) * len(weights) // _SAMPLED_ROWS)) for weight in weights]
    sampled = [weight[own].float() for weight, own in zip(weights, rows, strict=True)]
    original = torch.cat(sampled).T
    roots = torch.cat([tokens.weights for tokens in held_out]).sqrt()[:, None]
    inputs = torch.cat([tokens.inputs for tokens in held_out]) * roots
    targets = torch.cat([tokens.targets for tokens in held_out]) * roots
    if not targets_are_outputs:
        gradient, residuals = moments.cross @ original, targets @ original
    else:
        gradient = moments.cross[:, rows[0]] - moments.gram @ original
        residuals = targets[:, rows[0]] - inputs @ original
    noise = torch.cat([_rounding_noise(weight * scales, grid) for weight, grid in zip(sampled, grids, strict=True)])
    gradient = (gradient / (moments.tokens * scales[:, None]))[order]
    lengths = [len(tokens.weights) for tokens in held_out]
    trial = Trial(hessian, ridge, gradient, noise.T[order], (inputs / scales)[:, order], residuals, lengths)
    return choose_regularization(trial)


class LayerProblem:
    """The damped Hessian of one input, factorised once for all the projections that read it.

    Inside, inputs are scaled by channel and sorted by rising energy, and matrices are [inputs, outputs].
    """

    def __init__(
        self,
        moments: Moments,
        weights: Sequence[Tensor],
        regularization: Regularization,
        source_rows: Tensor | None = None,
        beams: int = 1,
    ) -> None:
        self._beams, self._fit_strength = beams, regularization.fit_strength
        hessian, self.scales, self._order, ridge = _arranged_hessian(
            moments.take_gram().div_(moments.tokens), moments.tokens, weights, source_rows
        )
        damping = regularization.damping * ridge
        hessian.diagonal().add_(damping)
        self._factor = torch.linalg.cholesky(hessian.T).T.contiguous()
        # Scaling an input scales its column of the factor, so nothing is factorised again.
        refined = refining_scales(weights, self.scales, self._factor.diagonal()[self._order.argsort()], source_rows)
        self._factor /= refined[self._order]
        self.scales *= refined
        self._damping = (damping / refined[self._order].square())[:, None]
        self._cross = moments.cross[self._order].div_(moments.tokens * self.scales[self._order, None])

    def solve_input_projections(self, weights: Sequence[Tensor], grids: Sequence[Grid]) -> list[Quantized]:
        """The moments' targets are ΔX, the float model's inputs less the compressed model's.

        Y = (X + ΔX) W, so W* = W + (H + D)⁻¹ XᵀΔX W. The factor before W is shared by all of `weights`.
        """
        drift = self._divide(self._cross[:, self._order] / self.scales[self._order])
        return [
            self._solve(weight, grid, lambda original, _: matmul(drift, original, add_to=original.clone()))
            for weight, grid in zip(weights, grids, strict=True)
        ]

    def solve_output_projection(self, weight: Tensor, grid: Grid) -> Quantized:
        """The moments' targets are Y itself: the outputs that bring the residual stream back to the float model's."""
        return self._solve(
            weight, grid, lambda original, rows: self._divide(self._cross[:, rows] + self._damping * original)
        )

    def _divide(self, matrix: Tensor) -> Tensor:
        """(H + D)⁻¹ `matrix`, by two triangular solves."""
        half = torch.linalg.solve_triangular(self._factor.T, matrix, upper=False)
        result: Tensor = torch.linalg.solve_triangular(self._factor, half, upper=True)
        return result.contiguous()

    def _solve(self, weight: Tensor, grid: Grid, fit: Callable[[Tensor, slice], Tensor]) -> Quantized:
        step, parts = max(1, _SLICE // weight.shape[1]), []
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            target = self._arranged(weight[rows])
            target.lerp_(fit(target, rows), self._fit_strength)
            parts.append(round_with_feedback(target, self._factor, self._order, grid, self._beams))
        codes, scales, zero_points, losses = (torch.cat(part) for part in zip(*parts, strict=True))
        outputs = self._factor @ self._arranged(weight[:: max(1, len(weight) // _SAMPLED_ROWS)])
        return Quantized(
            packed=pack_codes(codes, grid),
            scales=scales,
            zero_points=zero_points,
            input_scales=self.scales.clone(),
            output_scales=torch.ones(len(weight)),
            row_losses=losses,
            energy=outputs.square().sum(0).mean(),
        )

    def _arranged(self, weight: Tensor) -> Tensor:
        return (weight * self.scales).T.contiguous()[self._order]


def _arranged_hessian(
    hessian: Tensor, tokens: float, weights: Sequence[Tensor], source_rows: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns H scaled by channel and sorted by its diagonal, the scales [n], that order [n], and the ridge [n].

        ridge = 0.35 √(n / tokens) (diag H + median diag H), and D = damping · diag(ridge)

    `hessian` is overwritten.
    """
    scales = channel_scales(weights, hessian.diagonal(), source_rows)
    energy = hessian.div_(scales).div_(scales[:, None]).diagonal().clone()
    # Where the search for the damping starts: the fewer tokens there are to an input, the less the Hessian says.
    typical = float(energy.median()) or float(energy.mean()) or 1.0
    ridge = _RIDGE * math.sqrt(len(hessian) / tokens) * (energy + typical)
    order = energy.argsort(stable=True)
    torch.index_select(hessian[order], 1, order, out=hessian)
    return hessian, scales, order, ridge[order]


def _rounding_noise(weight: Tensor, grid: Grid) -> Tensor:
    """Uniform within each group's step."""
    groups = weight.view(len(weight), -1, grid.group_size or weight.shape[1])
    steps = (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / grid.top
    return ((torch.rand(groups.shape, generator=torch.Generator().manual_seed(0)) - 0.5) * steps).flatten(1)
