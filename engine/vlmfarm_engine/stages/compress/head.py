"""Plain rounding, for the head and the routers in int8. At eight bits, calibration gains them nothing."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlmfarm_engine.stages.compress.solver.channels import channel_scales
from vlmfarm_engine.stages.compress.solver.quantized import Grid, Quantized, pack_codes

_ROWS = 1024


def round_head(weight: Tensor, norm: Callable[[Tensor], Tensor], grid: Grid) -> Quantized:
    """What the norm before the head does to inputs of one size stands in for the size of the real ones."""
    signs = 1 - 2.0 * (torch.arange(weight.shape[1]) % 2)
    return round_rows(weight, channel_scales([weight], norm(signs).square()), grid)


def round_rows(weight: Tensor, input_scales: Tensor, grid: Grid) -> Quantized:
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales, zero_points, losses, energies = torch.empty(4, len(weight), 1)
    for start in range(0, len(weight), _ROWS):
        rows = slice(start, start + _ROWS)
        values = weight[rows] * input_scales
        least, most = values.amin(1, keepdim=True).clamp_max(0), values.amax(1, keepdim=True).clamp_min(0)
        span = torch.maximum(most, -least) / (grid.top // 2) if grid.symmetric else (most - least) / grid.top
        scales[rows] = span.clamp_min(1e-30)
        zero_points[rows] = grid.top // 2 + 1 if grid.symmetric else (-least / scales[rows]).round()
        levels = (values / scales[rows]).round_().add_(zero_points[rows]).clamp_(0, grid.top)
        codes[rows] = levels
        losses[rows] = levels.sub_(zero_points[rows]).mul_(scales[rows]).sub_(values).square_().sum(1, keepdim=True)
        energies[rows] = values.square_().sum(1, keepdim=True)
    return Quantized(
        packed=pack_codes(codes, grid),
        scales=scales,
        zero_points=zero_points.to(torch.uint8),
        input_scales=input_scales,
        output_scales=torch.ones(len(weight)),
        row_losses=losses[:, 0],
        energy=energies.mean(),
    )
