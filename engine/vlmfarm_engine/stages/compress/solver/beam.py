"""Rounding by beam search: a weight may take its second-nearest level, if that saves more on later weights.

It minimises the same ‖U (W - Q)‖² as `rounding`. That sum has one term for each input, and GPTQ is the greedy path
through the tree of choices. This keeps the `beams` cheapest paths for each output (the M-algorithm).
"""

import numpy as np
from numpy.typing import NDArray

from vlmfarm_engine.stages.compress.solver.kernels import Floats, Indexes, compiled

_LANES = 16
_WEIGHT, _TARGET, _SCALE, _INVERSE, _ZERO, _LEVEL = range(6)


@compiled  # type: ignore[untyped-decorator]
def search_block(
    outputs: Indexes,
    beams: int,
    start: int,
    stop: int,
    weights: Floats,
    factor: Floats,
    order: Indexes,
    scales: Floats,
    zero_points: Floats,
    top: np.float32,
    errors: Floats,
    codes: NDArray[np.uint8],
    losses: Floats,
) -> None:
    """`kernels.round_block` with a search, for consecutive `outputs`. The arguments have the same shapes."""
    count, group_size = stop - start, len(weights) // len(scales)
    pivots = np.diag(factor[start:stop, start:stop])
    coupling = np.ascontiguousarray(factor[start:stop, start:stop].T / pivots)
    # Each output's own numbers side by side, since a column of a wide matrix would fall into one set of the cache.
    tile = np.zeros((_LANES, 6, count), np.float32)
    targets, parents = np.zeros((2, beams, count), np.float32), np.zeros((count, beams), np.int64)
    levels, costs = np.zeros((count, beams), np.float32), np.zeros((2, beams), np.float32)
    for first in outputs[::_LANES]:
        lanes = min(_LANES, outputs[-1] + 1 - first)
        for j in range(count):
            row, group = start + j, order[start + j] // group_size
            for r in range(lanes):
                weight = tile[r, _WEIGHT, j] = weights[row, first + r]
                tile[r, _TARGET, j] = weight + errors[row, first + r] / pivots[j]
                scale = tile[r, _SCALE, j] = scales[group, first + r]
                tile[r, _INVERSE, j] = np.float32(1) / scale
                tile[r, _ZERO, j] = zero_points[group, first + r]
        for r in range(lanes):
            losses[first + r] += _search_levels(tile[r], coupling, pivots, top, targets, costs, parents, levels)
        for j in range(count):
            for r in range(lanes):
                level = tile[r, _LEVEL, j]
                codes[order[start + j], first + r] = np.uint8(np.int32(level + tile[r, _ZERO, j]))
                errors[start + j, first + r] = tile[r, _WEIGHT, j] - level * tile[r, _SCALE, j]


@compiled  # type: ignore[untyped-decorator]
def _search_levels(
    own: Floats,
    coupling: Floats,
    pivots: Floats,
    top: np.float32,
    targets: Floats,
    costs: Floats,
    parents: Indexes,
    levels: Floats,
) -> float:
    """For one output: each path goes on with the two nearest levels, and the cheapest paths stay.

    Fills in the levels of `own`, and gives their squared error. The last four are work space.
    """
    count, beams = levels.shape
    paths, now = 1, 0
    costs[0, 0] = 0
    for k in range(count):
        targets[0, 0, k] = own[_TARGET, k]
    for j in range(count - 1, -1, -1):
        scale, lowest, kept, later = own[_SCALE, j], -own[_ZERO, j], 0, 1 - now
        for side in range(2):
            for path in range(paths):
                exact = targets[now, path, j] * own[_INVERSE, j]
                level = min(max(np.rint(exact), lowest), lowest + top)
                if side:
                    level += np.float32(1) if exact > level else np.float32(-1)
                miss = (targets[now, path, j] - level * scale) * pivots[j]
                cost = costs[now, path] + miss * miss
                if not lowest <= level <= lowest + top or (kept == beams and cost >= costs[later, kept - 1]):
                    continue
                place, kept = min(kept, beams - 1), min(kept + 1, beams)
                while place and costs[later, place - 1] > cost:
                    costs[later, place] = costs[later, place - 1]
                    parents[j, place], levels[j, place] = parents[j, place - 1], levels[j, place - 1]
                    place -= 1
                costs[later, place], parents[j, place], levels[j, place] = cost, path, level
        for path in range(kept):
            parent, error = parents[j, path], own[_WEIGHT, j] - levels[j, path] * scale
            # Whole vectors, with no scalar tail. The targets from j on are never read again.
            for k in range(np.uint64(min(count, (j + 31) // 32 * 32))):
                targets[later, path, k] = targets[now, parent, k] + coupling[j, k] * error
        paths, now = kept, later
    path = 0
    for j in range(count):
        own[_LEVEL, j], path = levels[j, path], parents[j, path]
    return float(costs[now, 0])
