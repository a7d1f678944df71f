"""Channel scales for layers in which a few inputs, or their weights, dwarf the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

_SAMPLED_ROWS = 512
# Within this factor of the median, error feedback copes as well without scaling.
_TOLERATED = 2.0
_ACTIVATION_SHARE = 0.2
_MOST = 1e3


def channel_scales(weights: Sequence[Tensor], input_energy: Tensor, carriers: Tensor) -> Tensor:
    """What to multiply each column by. Columns with the same carrier get the same scale.

    Columns are brought to one size, so that none sets its group's range or drowns in it. Then those that add most to
    the output are raised a little. Moving a factor between an input and its column changes nothing in the result.
    """
    rows = torch.cat([weight[:: max(1, len(weight) // _SAMPLED_ROWS)] for weight in weights]).double()
    rows = rows / _floored(rows.abs().median(dim=1, keepdim=True).values, 1e-6)
    size = _floored(rows.square().mean(0).sqrt(), 1 / _MOST)
    contribution = _floored(input_energy.double().sqrt() * size, 0.1)
    ideal = (contribution**_ACTIVATION_SHARE / size).log()
    ideal = torch.zeros_like(ideal).scatter_reduce(0, carriers, ideal, "mean", include_self=False)[carriers]
    ideal = (ideal - ideal.median()).exp()
    return (ideal / ideal.clamp(1 / _TOLERATED, _TOLERATED)).clamp(1 / _MOST, _MOST).float()


def _floored(values: Tensor, share: float) -> Tensor:
    return values.clamp_min(float(values.median()) * share or float(values.max()) * share or 1.0)
