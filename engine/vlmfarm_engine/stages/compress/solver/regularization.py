"""Chooses how far a projection may follow its calibration tokens, by its error on tokens that it was not fitted to."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from vlmfarm_engine.models.matmul import matmul

_STEP, _LEAST_STEPS, _MOST_STEPS = 4.0, -2, 5
_STRENGTHS = torch.linspace(0, 1, 21)[:, None]
_REGRESSION_PENALTY = 20
"""How much more it counts that a sample does worse than under plain rounding, so that no gain on others hides it."""


@dataclass(frozen=True)
class Regularization:
    damping: float
    """Times the ridge: what is added to the Hessian's diagonal."""
    fit_strength: float
    """The share of the ridge regression's correction that is applied, from 0 to 1."""


@dataclass(frozen=True)
class Trial:
    """A few of a projection's outputs, which stand in for all. Inputs are scaled and sorted as in `LayerProblem`."""

    hessian: Tensor
    """[inputs, inputs], of the fitted tokens."""
    ridge: Tensor
    """[inputs]."""
    gradient: Tensor
    """[inputs, outputs]: Xᵀ R over the fitted tokens, where R is what the unchanged weights miss of their targets."""
    rounding_noise: Tensor
    """[inputs, outputs]: a draw of the errors that plain rounding makes."""
    held_out_inputs: Tensor
    """[tokens, inputs]."""
    held_out_residuals: Tensor
    """[tokens, outputs]: R on the held-out tokens."""
    held_out_lengths: list[int]
    """The tokens of each held-out sample."""


def choose_regularization(trial: Trial) -> Regularization:
    """Walks from a damping of 1 in the direction that lowers the held-out error, for as long as it does.

    With H + D = UᵀU, the fit moves the weights by s·(H + D)⁻¹ XᵀR, and rounding with error feedback by
    U⁻¹ diag(U) ε, where ε is the noise of plain rounding. High damping takes the first to 0 and the second to ε, so
    plain rounding is the end of the path, and any point before it is chosen because it did better.
    """
    inputs, residuals = trial.held_out_inputs, trial.held_out_residuals
    # Each output counts by its share of what plain rounding would leave, or the largest would decide alone.
    plain = residuals.square() + matmul(inputs, trial.rounding_noise).square()
    importance = 1 / plain.sum(0).clamp_min(float(plain.sum(0).max()) * 1e-6 or 1.0)

    def by_sample(squares: Tensor) -> Tensor:
        return torch.stack([own.sum() for own in (squares @ importance).split(trial.held_out_lengths)])

    plain_errors, unfitted = by_sample(plain), by_sample(residuals.square())
    damped = trial.hessian.diagonal()
    energy = damped.clone()

    @cache
    def attempt(step: int) -> tuple[float, float]:
        damped.copy_(energy + _STEP**step * trial.ridge)
        lower, failed = torch.linalg.cholesky_ex(trial.hessian.T)
        if failed:
            return math.inf, 0.0
        half = torch.linalg.solve_triangular(lower, trial.gradient, upper=False)
        noise = lower.diagonal()[:, None] * trial.rounding_noise
        moves = torch.linalg.solve_triangular(lower.T, torch.cat([half, noise], dim=1), upper=True)
        fitted, rounded = matmul(inputs, moves).chunk(2, dim=1)
        # [strengths, samples]: ‖R - s·fitted‖² + ‖rounded‖², since the noise is independent of the rest.
        errors = unfitted + by_sample(rounded.square()) - 2 * _STRENGTHS * by_sample(fitted * residuals)
        errors += _STRENGTHS.square() * by_sample(fitted.square())
        costs = (errors + _REGRESSION_PENALTY * (errors - plain_errors).clamp_min(0)).sum(1)
        return float(costs.min()), float(_STRENGTHS[costs.argmin()])

    step = 0
    direction = 1 if attempt(1)[0] <= attempt(0)[0] else -1
    while _LEAST_STEPS <= step + direction <= _MOST_STEPS and attempt(step + direction)[0] <= attempt(step)[0]:
        step += direction
    return Regularization(_STEP**step, attempt(step)[1])
