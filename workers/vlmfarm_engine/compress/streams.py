"""The calibration tokens on their way through the float model and through the compressed one, a block at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from vlmfarm_engine.calibrate.sequences import token_weights
from vlmfarm_engine.compress.plan import Plan
from vlmfarm_engine.compress.solver.moments import Moments, Tokens
from vlmfarm_engine.compress.solver.problem import Problem, regularize
from vlmfarm_engine.compress.solver.quantized import Grid, Quantized
from vlmfarm_engine.reference.batch import Batch, Layout
from vlmfarm_engine.reference.decoder import Block, Context, Decoder
from vlmfarm_engine.scratch import Shelf

Solution = dict[str, Quantized]
"""By the projection's full name."""

_TRIAL_TOKENS = 160
"""Of each held-out sample."""


class Streams:
    """`batches` come with whether they are held out: used first to choose the regularization, and only then fitted."""

    def __init__(self, decoder: Decoder, batches: Iterable[tuple[Batch, bool]], shelf: Shelf, beams: int) -> None:
        self._decoder, self._shelf, self._beams = decoder, shelf, beams
        self._layouts: list[Layout] = []
        self._weights: list[Tensor] = []
        self._added_layers: list[int] = []
        self._fitted: list[int] = []
        self._held_out: list[int] = []
        for index, (batch, is_held_out) in enumerate(batches):
            (self._held_out if is_held_out else self._fitted).append(index)
            self._layouts.append(batch.layout)
            self._weights.append(token_weights(batch))
            self._added_layers.append(len(batch.layer_inputs))
            shelf["float", index] = shelf["compressed", index] = batch.embeds
            for layer, added in enumerate(batch.layer_inputs):
                shelf[layer, index] = added

    def solve(self, layer: int, plan: Plan) -> Solution:
        """Solve the layer that the streams stand before, and move them past it."""
        solution: Solution = {}
        for block in self._decoder.layers[layer]:
            solution |= self._solve_readers(block, plan)
            solution |= self._solve_writer(block, plan, solution)
        self._add_layer_inputs(layer)
        return solution

    def replay(self, layer: int, plan: Plan, solution: Solution) -> None:
        """Move the streams past a layer that was solved before. They end bit for bit where `solve` left them."""
        for block in self._decoder.layers[layer]:
            compressed = _with_solved(block, (*block.readers, block.writer), plan, solution)
            for index, context in self._contexts():
                self._shelf["float", index] = block(self._shelf["float", index], context)
                self._shelf["compressed", index] = compressed(self._shelf["compressed", index], context)
        self._add_layer_inputs(layer)

    def _solve_readers(self, block: Block, plan: Plan) -> Solution:
        names = [block.full_name(reader) for reader in block.readers]
        weights = [block.weight(reader) for reader in block.readers]
        grids = [plan[name] for name in names]

        def tokens(index: int) -> Tokens:
            inputs = block.norm(self._shelf["compressed", index])
            return Tokens(inputs, block.norm(self._shelf["float", index]) - inputs, self._weights[index])

        return dict(zip(names, self._problem(tokens, weights, grids).solve_readers(weights, grids), strict=True))

    def _solve_writer(self, block: Block, plan: Plan, solution: Solution) -> Solution:
        name, carrier = block.full_name(block.writer), block.full_name(block.readers[-1])
        weight, bias, carriers = block.weight(block.writer), block.bias(block.writer), block.carriers()
        self._mix(block, _with_solved(block, block.readers, plan, solution))

        def tokens(index: int) -> Tokens:
            missing = self._shelf["float", index] - self._shelf["compressed", index]
            return Tokens(
                self._shelf["mixed", index], missing if bias is None else missing - bias, self._weights[index]
            )

        problem = self._problem(tokens, [weight], [plan[name]], carriers)
        output_scales = torch.ones_like(solution[carrier].output_scales).index_copy(0, carriers, problem.scales)
        solved = {
            name: problem.solve_writer(weight, plan[name]),
            carrier: replace(solution[carrier], output_scales=output_scales),
        }
        compressed = _with_solved(block, [block.writer], plan, solved)
        for index in range(len(self._layouts)):
            written = compressed.project(block.writer, self._shelf["mixed", index])
            self._shelf["compressed", index] = self._shelf["compressed", index] + written
        return solved

    def _problem(
        self, tokens: Callable[[int], Tokens], weights: list[Tensor], grids: list[Grid], carriers: Tensor | None = None
    ) -> Problem:
        rows, columns = weights[0].shape
        moments = Moments(columns, columns if carriers is None else rows)
        for index in self._fitted:
            moments.add(tokens(index))
        held_out = [
            sample
            for index in self._held_out
            for sample in tokens(index).by_sample(self._layouts[index].lengths, _TRIAL_TOKENS)
        ]
        regularization = regularize(moments, held_out, weights, grids, carriers)
        for index in self._held_out:
            moments.add(tokens(index))
        return Problem(moments, weights, regularization, carriers, self._beams)

    def _mix(self, block: Block, compressed: Block) -> None:
        """Move the float stream past the block, and the compressed one up to the block's writer."""
        for index, context in self._contexts():
            self._shelf["float", index] = block(self._shelf["float", index], context)
            self._shelf["mixed", index] = compressed.mix(block.norm(self._shelf["compressed", index]), context)

    def _add_layer_inputs(self, layer: int) -> None:
        for index, depth in enumerate(self._added_layers):
            if layer < depth:
                for stream in ("float", "compressed"):
                    self._shelf[stream, index] = self._shelf[stream, index] + self._shelf[layer, index]

    def _contexts(self) -> Iterator[tuple[int, Context]]:
        return enumerate(map(self._decoder.context, self._layouts))


def _with_solved(block: Block, projections: Iterable[str], plan: Plan, solution: Mapping[str, Quantized]) -> Block:
    names = {projection: block.full_name(projection) for projection in projections}
    return block.with_weights({short: solution[name].dequantized(plan[name]) for short, name in names.items()})
