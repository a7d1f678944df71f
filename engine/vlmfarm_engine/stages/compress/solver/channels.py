"""Channel scales s [n]: the weights of input j are multiplied by s[j], and the input is divided by it.

That leaves the layer's output as it was, and changes only the rounding error, as in AWQ. Here `weights` are as
PyTorch stores them, each [outputs, n], so an input is a column. Inputs with the same `source_rows` get one scale,
since the division is folded into that one row of the layer before.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLED_ROWS = 512
# Within this factor of the median, an input's size says too little: error feedback makes up for most of it.
_TOLERATED = 2.0
_ACTIVATION_SHARE = 0.2
_MOST = 1e3
_PIVOT_POWER, _SIZE_POWER, _MOST_REFINED = 0.25, 0.45, 4.0


def channel_scales(weights: Sequence[Tensor], input_energy: Tensor, source_rows: Tensor | None = None) -> Tensor:
    """The first scales, for layers in which a few inputs, or their weights, dwarf the rest.

        s[j] = (√H[j, j] · size[j])^0.2 / size[j], with size[j] the RMS of column j and `input_energy` = diag H

    The division brings columns to one size, so that none sets its group's range or drowns in it. The other factor
    favours those that add most to the output. Only the part beyond a factor of 2 from the median is applied.
    """
    size = _column_sizes(weights)
    contribution = _floored(input_energy.double().sqrt() * size, 0.1)
    ideal = _shared(contribution**_ACTIVATION_SHARE / size, source_rows)
    return (ideal / ideal.clamp(1 / _TOLERATED, _TOLERATED)).clamp(1 / _MOST, _MOST).float()


def refining_scales(
    weights: Sequence[Tensor], scales: Tensor, pivots: Tensor, source_rows: Tensor | None = None
) -> Tensor:
    """Further factors for columns that have `scales`, once the Hessian is factorised.

        r[j] = pivot[j]^0.25 / (size[j] · s[j])^0.45, within a factor of 4 from the median

    A column's pivot is what its rounding error costs after feedback. Raising the column lowers that cost, and widens
    its group's range. The powers that balance the two were chosen on held-out calibration tokens.
    """
    ideal = _shared(pivots.double() ** _PIVOT_POWER / (_column_sizes(weights) * scales) ** _SIZE_POWER, source_rows)
    return ideal.clamp(1 / _MOST_REFINED, _MOST_REFINED).float()


def _column_sizes(weights: Sequence[Tensor]) -> Tensor:
    rows = torch.cat([weight[:: max(1, len(weight) // _SAMPLED_ROWS)] for weight in weights]).double()
    rows = rows / _floored(rows.abs().median(dim=1, keepdim=True).values, 1e-6)
    return _floored(rows.square().mean(0).sqrt(), 1 / _MOST)


def _shared(scales: Tensor, source_rows: Tensor | None = None) -> Tensor:
    """The geometric mean over the columns of each source row, with the median at 1."""
    logs = scales.log()
    if source_rows is not None:
        by_row = logs.new_zeros(int(source_rows.max()) + 1)
        logs = by_row.scatter_reduce(0, source_rows, logs, "mean", include_self=False)[source_rows]
    return (logs - logs.median()).exp()


def _floored(values: Tensor, share: float) -> Tensor:
    return values.clamp_min(float(values.median()) * share or float(values.max()) * share or 1.0)
