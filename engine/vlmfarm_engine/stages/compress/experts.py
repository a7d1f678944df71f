"""Solves a mixture of experts, one expert at a time.

An expert is fitted to the tokens that are routed to it. A spread of all other tokens counts a little too, so an expert
that few tokens reach, or none, is still fitted to inputs of the right kind.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vlmfarm_engine.models.experts import DOWN, GATE, UP
from vlmfarm_engine.models.matmul import linear
from vlmfarm_engine.stages.compress.solver.fitting import Fitter
from vlmfarm_engine.stages.compress.solver.moments import TokenBatch
from vlmfarm_engine.stages.compress.solver.quantized import Grid, Quantized

_SPREAD_TOKENS, _SPREAD_WEIGHT = 512, 0.1


@dataclass(frozen=True)
class RoutedTokens:
    """All calibration tokens, as the compressed model routes them."""

    inputs: Tensor
    float_inputs: Tensor
    weights: Tensor
    is_held_out: Tensor
    chosen: Tensor
    """[tokens, experts per token]."""
    shares: Tensor
    """The same shape: what each chosen expert's output is multiplied by."""

    def weights_for(self, expert: int) -> Tensor:
        """An error in an expert's output counts by the square of its share."""
        weights = (self.shares.square() * (self.chosen == expert)).sum(1) / self.shares.square().mean()
        for rows in (self.is_held_out.nonzero()[:, 0], (~self.is_held_out).nonzero()[:, 0]):
            weights[rows[:: -(-len(weights) // _SPREAD_TOKENS)]] += _SPREAD_WEIGHT
        return weights * self.weights


def solve_experts(
    tokens: RoutedTokens,
    weights: Mapping[str, Tensor],
    activation: Callable[[Tensor], Tensor],
    grids: Mapping[str, Grid],
    beams: int,
) -> dict[str, Quantized]:
    """`weights` are [experts, outputs, inputs]. In the result, each expert's rows follow the last one's."""
    solved = [
        _solve_expert(tokens, expert, {name: own[expert] for name, own in weights.items()}, activation, grids, beams)
        for expert in range(len(weights[GATE]))
    ]
    return {name: _stacked([own[name] for own in solved]) for name in weights}


def _solve_expert(
    tokens: RoutedTokens,
    expert: int,
    weights: Mapping[str, Tensor],
    activation: Callable[[Tensor], Tensor],
    grids: Mapping[str, Grid],
    beams: int,
) -> dict[str, Quantized]:
    counts = tokens.weights_for(expert)
    rows = [((counts > 0) & (tokens.is_held_out == is_held_out)).nonzero()[:, 0] for is_held_out in (False, True)]
    inputs, float_inputs = ([whole[own] for own in rows] for whole in (tokens.inputs, tokens.float_inputs))
    fitter = Fitter([0], {1: [len(rows[1])]}, beams)

    def drift(part: int) -> TokenBatch:
        return TokenBatch(inputs[part], float_inputs[part] - inputs[part], counts[rows[part]])

    # Experts share their input in the graph, so none can have channel scales of its own.
    one_scale = torch.zeros(weights[GATE].shape[1], dtype=torch.long)
    gate, up = fitter.solve_shared_input(drift, [weights[GATE], weights[UP]], [grids[GATE], grids[UP]], one_scale)
    rounded = {GATE: gate.dequantized(grids[GATE]), UP: up.dequantized(grids[UP])}

    def mix(hidden: Tensor, own: Mapping[str, Tensor]) -> Tensor:
        return activation(linear(hidden, own[GATE])) * linear(hidden, own[UP])

    mixed = [
        TokenBatch(mix(own, rounded), linear(mix(exact, weights), weights[DOWN]), counts[part])
        for own, exact, part in zip(inputs, float_inputs, rows, strict=True)
    ]
    down = fitter.solve_for_outputs(mixed.__getitem__, weights[DOWN], grids[DOWN], None)
    return {
        GATE: gate,
        UP: replace(up, scales=up.scales / down.input_scales[:, None]),
        DOWN: replace(down, input_scales=torch.ones_like(down.input_scales)),
    }


def _stacked(parts: list[Quantized]) -> Quantized:
    by_row = ("packed", "scales", "zero_points", "output_scales", "row_losses")
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in by_row}
    return replace(parts[0], energy=torch.stack([part.energy for part in parts]).mean(), **joined)
