"""The two loops that no matmul can do. Matrices are transposed, so that inner loops run along the outputs."""

import numba
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indexes = NDArray[np.int64]

_TILE = 64
_SMALLEST_SCALE = np.float32(1e-30)
compiled = numba.njit(fastmath=True, nogil=True, cache=True, error_model="numpy")


@compiled  # type: ignore[untyped-decorator]
def search_grids(
    weights: Floats,
    members: Indexes,
    importance: Floats,
    shrinks: Floats,
    top: np.float32,
    symmetric: bool,
    scales: Floats,
    zero_points: Floats,
) -> None:
    """For each group and output, the range whose rounding error, weighted by `importance`, is least.

    `members` [groups, group size] are rows of `weights` [inputs, outputs]. Fills the last two, [groups, outputs].
    """
    one, middle = np.float32(1), (top + np.float32(1)) / np.float32(2)
    tile = np.zeros((members.shape[1], _TILE), np.float32)
    state = np.zeros((7, _TILE), np.float32)
    least, most, scale, inverse, zero, error, best = (
        state[0],
        state[1],
        state[2],
        state[3],
        state[4],
        state[5],
        state[6],
    )
    for group in range(len(members)):
        for start in range(0, weights.shape[1], _TILE):
            count = min(_TILE, weights.shape[1] - start)
            for r in range(_TILE):
                least[r], most[r], best[r] = 0, 0, 3e38
            for j in range(len(tile)):
                row = weights[members[group, j], start:]
                for r in range(count):
                    tile[j, r] = row[r]
                    least[r], most[r] = min(least[r], row[r]), max(most[r], row[r])
            for upper in shrinks:
                for lower in shrinks:
                    for r in range(count):
                        if symmetric:  # The side that reaches further gets the one extra code.
                            size = max(max(most[r], -least[r]) * upper * lower / middle, _SMALLEST_SCALE)
                            scale[r], zero[r] = -size if most[r] > -least[r] else size, middle
                        else:
                            scale[r] = max((most[r] * upper - least[r] * lower) / top, _SMALLEST_SCALE)
                            zero[r] = min(np.rint(-least[r] * lower / scale[r]), top)
                        inverse[r], error[r] = one / scale[r], 0
                    for j in range(len(tile)):
                        weight, values = importance[members[group, j]], tile[j]
                        for r in range(count):
                            miss = values[r] - scale[r] * min(
                                max(np.rint(values[r] * inverse[r]), -zero[r]), top - zero[r]
                            )
                            error[r] += weight * miss * miss
                    for r in range(count):
                        if error[r] < best[r]:
                            best[r] = error[r]
                            scales[group, start + r], zero_points[group, start + r] = scale[r], zero[r]


@compiled  # type: ignore[untyped-decorator]
def round_block(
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
    """Round inputs `stop - 1` down to `start`, each making up for the errors of those rounded before it.

        Q[j] = nearest level to W[j] + Σ over k > j of U[j, k] (W[k] - Q[k]) / U[j, j]

    `weights`, `errors` and `codes` are [n, m], `factor` is U, `scales` and `zero_points` are [groups, m], and `losses`
    is [m]. Row j of `errors` comes in as the part of that sum from `stop` on, and leaves as W[j] - Q[j].
    `order` gives each input's place in the stored matrix, which is how `codes` and the groups are laid out.
    """
    group_size = len(weights) // len(scales)
    for j in range(stop - 1, start - 1, -1):
        pull = errors[j]
        for k in range(j + 1, stop):
            coupling, error = factor[j, k], errors[k]
            for r in range(len(pull)):
                pull[r] += coupling * error[r]
        pivot, weight, code = factor[j, j], weights[j], codes[order[j]]
        scale, zero = scales[order[j] // group_size], zero_points[order[j] // group_size]
        for r in range(len(pull)):
            target = weight[r] + pull[r] / pivot
            level = min(max(np.rint(target / scale[r]), -zero[r]), top - zero[r])
            miss = (target - level * scale[r]) * pivot
            losses[r] += miss * miss
            code[r] = np.uint8(np.int32(level + zero[r]))
            pull[r] = weight[r] - level * scale[r]
