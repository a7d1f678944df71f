"""What to multiply each column by. Moving a factor between an input and its column changes only the rounding error."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLED_ROWS = 512
# Within this factor of the median, an input's size says too little: error feedback makes up for most of it.
_TOLERATED = 2.0
_ACTIVATION_SHARE = 0.2
_MOST = 1e3
_PIVOT_POWER, _SIZE_POWER, _MOST_REFINED = 0.25, 0.45, 4.0


def channel_scales(weights: Sequence[Tensor], input_energy: Tensor, carriers: Tensor | None = None) -> Tensor:
    """For layers in which a few inputs, or their weights, dwarf the rest. Columns with one carrier get one scale.

    Columns are brought to one size, so that none sets its group's range or drowns in it. Then those that add most to
    the output are raised a little.
    """
    size = _column_sizes(weights)
    contribution = _floored(input_energy.double().sqrt() * size, 0.1)
    ideal = _shared(contribution**_ACTIVATION_SHARE / size, carriers)
    return (ideal / ideal.clamp(1 / _TOLERATED, _TOLERATED)).clamp(1 / _MOST, _MOST).float()


def refining_scales(
    weights: Sequence[Tensor], scales: Tensor, pivots: Tensor, carriers: Tensor | None = None
) -> Tensor:
    """Further factors for columns that have `scales`, once the Hessian is factorised.

    A column's pivot is what its rounding error costs after feedback. Raising the column lowers that cost, and widens
    its group's range. The powers that balance the two were chosen on held-out calibration tokens.
    """
    ideal = _shared(pivots.double() ** _PIVOT_POWER / (_column_sizes(weights) * scales) ** _SIZE_POWER, carriers)
    return ideal.clamp(1 / _MOST_REFINED, _MOST_REFINED).float()


def _column_sizes(weights: Sequence[Tensor]) -> Tensor:
    rows = torch.cat([weight[:: max(1, len(weight) // _SAMPLED_ROWS)] for weight in weights]).double()
    rows = rows / _floored(rows.abs().median(dim=1, keepdim=True).values, 1e-6)
    return _floored(rows.square().mean(0).sqrt(), 1 / _MOST)


def _shared(scales: Tensor, carriers: Tensor | None = None) -> Tensor:
    """The geometric mean over each carrier's columns, with the median at 1."""
    logs = scales.log()
    if carriers is not None:
        logs = torch.zeros_like(logs).scatter_reduce(0, carriers, logs, "mean", include_self=False)[carriers]
    return (logs - logs.median()).exp()


def _floored(values: Tensor, share: float) -> Tensor:
    return values.clamp_min(float(values.median()) * share or float(values.max()) * share or 1.0)
