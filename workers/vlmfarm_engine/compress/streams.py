"""The calibration tokens on their way through the float model and through the compressed one, a block at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from vlmfarm_engine.calibrate.sequences import token_weights
from vlmfarm_engine.compress.plan import Plan
from vlmfarm_engine.compress.solver.moments import Moments
from vlmfarm_engine.compress.solver.problem import Problem
from vlmfarm_engine.compress.solver.quantized import Quantized
from vlmfarm_engine.reference.batch import Batch, Layout
from vlmfarm_engine.reference.decoder import Block, Context, Decoder
from vlmfarm_engine.scratch import Shelf

Solution = dict[str, Quantized]
"""By the projection's full name."""


class Streams:
    def __init__(self, decoder: Decoder, batches: Iterable[Batch], shelf: Shelf, beams: int) -> None:
        self._decoder, self._shelf, self._beams = decoder, shelf, beams
        self._layouts: list[Layout] = []
        self._weights: list[Tensor] = []
        self._added_layers: list[int] = []
        for index, batch in enumerate(batches):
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
        moments = Moments(weights[0].shape[1], weights[0].shape[1])
        for index, token_weight in enumerate(self._weights):
            inputs = block.norm(self._shelf["compressed", index])
            moments.add(inputs, block.norm(self._shelf["float", index]) - inputs, token_weight)
        solved = Problem(moments, weights, beams=self._beams).solve_readers(weights, [plan[name] for name in names])
        return dict(zip(names, solved, strict=True))

    def _solve_writer(self, block: Block, plan: Plan, solution: Solution) -> Solution:
        name, carrier = block.full_name(block.writer), block.full_name(block.readers[-1])
        weight, carriers = block.weight(block.writer), block.carriers()
        problem = Problem(
            self._mix(block, _with_solved(block, block.readers, plan, solution)), [weight], carriers, self._beams
        )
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

    def _mix(self, block: Block, compressed: Block) -> Moments:
        """Move the float stream past the block, and the compressed one up to the block's writer."""
        rows, columns = block.weight(block.writer).shape
        moments, bias = Moments(columns, rows), block.bias(block.writer)
        for index, context in self._contexts():
            goal = self._shelf["float", index] = block(self._shelf["float", index], context)
            hidden = self._shelf["compressed", index]
            mixed = self._shelf["mixed", index] = compressed.mix(block.norm(hidden), context)
            moments.add(mixed, goal - hidden if bias is None else goal - hidden - bias, self._weights[index])
        return moments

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
