"""Rounding with error feedback (GPTQ), on grids whose ranges are searched first."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from vlmfarm_engine.models.matmul import matmul
from vlmfarm_engine.stages.compress.solver import kernels
from vlmfarm_engine.stages.compress.solver.beam import search_block
from vlmfarm_engine.stages.compress.solver.quantized import Grid

_BLOCK, _SEARCHED_BLOCK = 24, 384
_STEPS = 6
_NARROWEST = {2: 0.5, 3: 0.65, 4: 0.75, 8: 1.0}


def round_with_feedback(
    weights: Tensor, factor: Tensor, order: Tensor, grid: Grid, beams: int = 1
) -> tuple[Tensor, ...]:
    """Finds Q on the grid that makes ‖U (W - Q)‖² small, with W = `weights` and U = `factor`.

    That is the squared error of the layer's outputs. Since U is upper triangular, the last input can be rounded
    first, and each earlier one then makes up for the errors so far. Inputs come sorted by rising diag H, so this is
    GPTQ in activation order, with the groups fixed beforehand.

    Row j of `weights` [inputs, outputs] is input `order[j]` of the layer; groups follow the layer's own order.
    Gives codes [outputs, inputs], scales and zero points [outputs, groups], and each output's squared error.
    """
    scales, zero_points = _search_grids(weights, factor.diagonal().square(), order, grid)
    errors = torch.zeros_like(weights)
    codes, losses = torch.empty_like(weights, dtype=torch.uint8), torch.zeros(weights.shape[1])
    given = [tensor.numpy() for tensor in (weights, factor, order, scales, zero_points)]
    arguments = [*given, np.float32(grid.top), *(tensor.numpy() for tensor in (errors, codes, losses))]

    def round_greedily(start: int, stop: int) -> None:
        kernels.round_block(start, stop, *arguments)

    def search(start: int, stop: int) -> None:
        shares = torch.arange(weights.shape[1]).chunk(torch.get_num_threads())
        with ThreadPoolExecutor(len(shares)) as pool:
            list(pool.map(lambda outputs: search_block(outputs.numpy(), beams, start, stop, *arguments), shares))

    # With 256 levels, too little error is left to be worth a search.
    block, round_block = (_SEARCHED_BLOCK, search) if beams > 1 and grid.bits < 8 else (_BLOCK, round_greedily)
    _sweep(0, len(weights), factor, errors, block, round_block)
    return codes.T.contiguous(), scales.T.contiguous(), zero_points.T.contiguous().to(torch.uint8), losses


def _sweep(
    start: int, stop: int, factor: Tensor, errors: Tensor, block: int, round_block: Callable[[int, int], None]
) -> None:
    """Halving leaves nearly all of the feedback to large matmuls."""
    if stop - start <= block:
        round_block(start, stop)
        return
    middle = (start + stop) // 2
    _sweep(middle, stop, factor, errors, block, round_block)
    matmul(factor[start:middle, middle:stop], errors[middle:stop], add_to=errors[start:middle])
    _sweep(start, middle, factor, errors, block, round_block)


def _search_grids(weights: Tensor, importance: Tensor, order: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    members = order.argsort().view(-1, grid.group_size or len(order))
    scales, zero_points = torch.ones(2, len(members), weights.shape[1])
    # The fewer levels there are, and the more weights share them, the more clipping gains.
    narrowest = _NARROWEST[grid.bits] * (1 if grid.group_size else 2 / 3)
    shrinks = np.linspace(1, narrowest, _STEPS if grid.bits < 8 else 1, dtype=np.float32)
    relative = (importance / importance.max()).numpy()

    def search(own_members: Tensor, own_scales: Tensor, own_zero_points: Tensor) -> None:
        options = shrinks, np.float32(grid.top), grid.symmetric
        kernels.search_grids(
            weights.numpy(), own_members.numpy(), relative, *options, own_scales.numpy(), own_zero_points.numpy()
        )

    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(search, members.chunk(threads), scales.chunk(threads), zero_points.chunk(threads)))
    return scales, zero_points
