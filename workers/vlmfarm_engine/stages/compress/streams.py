"""Passes the calibration tokens through the float model and the compressed one side by side, a block at a time.

Each projection is fitted to give the float model's outputs from the compressed model's inputs, so it makes up for the
errors of the layers before it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from vlmfarm_engine.models.float_model.batch import Batch, Layout
from vlmfarm_engine.models.float_model.decoder import AttentionContext, Block, FloatDecoder
from vlmfarm_engine.models.graphs.weights import HEAD
from vlmfarm_engine.stages.calibrate.sequences import token_weights
from vlmfarm_engine.stages.compress.plan import Plan
from vlmfarm_engine.stages.compress.solver.moments import Moments, TokenBatch
from vlmfarm_engine.stages.compress.solver.problem import LayerProblem, regularize
from vlmfarm_engine.stages.compress.solver.quantized import Grid, Quantized
from vlmfarm_engine.system.scratch import SpillStore

Solution = dict[str, Quantized]
"""By the projection's full name."""

_TRIAL_TOKENS = 160
"""Of each held-out sample."""


class ActivationStreams:
    """`batches` come with whether they are held out: used first to choose the regularization, and only then fitted."""

    def __init__(
        self, decoder: FloatDecoder, batches: Iterable[tuple[Batch, bool]], store: SpillStore, beams: int
    ) -> None:
        self._decoder, self._store, self._beams = decoder, store, beams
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
            store["float", index] = store["compressed", index] = batch.embeds
            for layer, added in enumerate(batch.layer_inputs):
                store[layer, index] = added

    def solve(self, layer: int, plan: Plan) -> Solution:
        """Solves the next layer, and moves both streams past it."""
        solution: Solution = {}
        for block in self._decoder.layers[layer]:
            solution |= self._solve_input_projections(block, plan)
            solution |= self._solve_output_projection(block, plan, solution)
        self._add_layer_inputs(layer)
        return solution

    def replay(self, layer: int, plan: Plan, solution: Solution) -> None:
        """Move the streams past a layer that was solved before. They end bit for bit where `solve` left them."""
        for block in self._decoder.layers[layer]:
            compressed = with_solved(block, block.projections, plan, solution)
            for index, context in self._contexts():
                self._store["float", index] = block(self._store["float", index], context)
                self._store["compressed", index] = compressed(self._store["compressed", index], context)
        self._add_layer_inputs(layer)

    def solve_head(self, plan: Plan) -> Solution:
        """After the last layer. Only the tokens that predict an answer's count."""
        weights = [own * layout.predicts for own, layout in zip(self._weights, self._layouts, strict=True)]
        return self._solve_after_norm(self._decoder.norm, {HEAD: self._decoder.head.weight}, plan, weights)

    def _solve_input_projections(self, block: Block, plan: Plan) -> Solution:
        weights = {block.full_name(projection): block.weight(projection) for projection in block.input_projections}
        return self._solve_after_norm(block.norm, weights, plan, self._weights)

    def _solve_after_norm(
        self, norm: Callable[[Tensor], Tensor], named: Mapping[str, Tensor], plan: Plan, token_weights: list[Tensor]
    ) -> Solution:
        def tokens(index: int) -> TokenBatch:
            inputs = norm(self._store["compressed", index])
            return TokenBatch(inputs, norm(self._store["float", index]) - inputs, token_weights[index])

        weights, grids = list(named.values()), [plan[name] for name in named]
        solved = self._problem(tokens, weights, grids).solve_input_projections(weights, grids)
        return dict(zip(named, solved, strict=True))

    def _solve_output_projection(self, block: Block, plan: Plan, solution: Solution) -> Solution:
        name, source = block.full_name(block.output_projection), block.full_name(block.input_projections[-1])
        weight, bias, source_rows = (
            block.weight(block.output_projection),
            block.bias(block.output_projection),
            block.source_rows(),
        )
        self._mix(block, with_solved(block, block.input_projections, plan, solution))

        def tokens(index: int) -> TokenBatch:
            missing = self._store["float", index] - self._store["compressed", index]
            return TokenBatch(
                self._store["mixed", index], missing if bias is None else missing - bias, self._weights[index]
            )

        problem = self._problem(tokens, [weight], [plan[name]], source_rows)
        output_scales = torch.ones_like(solution[source].output_scales).index_copy(0, source_rows, problem.scales)
        solved = {
            name: problem.solve_output_projection(weight, plan[name]),
            source: replace(solution[source], output_scales=output_scales),
        }
        compressed = with_solved(block, [block.output_projection], plan, solved)
        for index in range(len(self._layouts)):
            written = compressed.project(block.output_projection, self._store["mixed", index])
            self._store["compressed", index] = self._store["compressed", index] + written
        return solved

    def _problem(
        self,
        tokens: Callable[[int], TokenBatch],
        weights: list[Tensor],
        grids: list[Grid],
        source_rows: Tensor | None = None,
    ) -> LayerProblem:
        rows, columns = weights[0].shape
        moments = Moments(columns, columns if source_rows is None else rows)
        for index in self._fitted:
            moments.accumulate(tokens(index))
        held_out = [
            sample
            for index in self._held_out
            for sample in tokens(index).by_sample(self._layouts[index].lengths, _TRIAL_TOKENS)
        ]
        regularization = regularize(moments, held_out, weights, grids, source_rows)
        for index in self._held_out:
            moments.accumulate(tokens(index))
        return LayerProblem(moments, weights, regularization, source_rows, self._beams)

    def _mix(self, block: Block, compressed: Block) -> None:
        """Move the float stream past the block, and the compressed one up to its output projection."""
        for index, context in self._contexts():
            self._store["float", index] = block(self._store["float", index], context)
            self._store["mixed", index] = compressed.mix(block.norm(self._store["compressed", index]), context)

    def _add_layer_inputs(self, layer: int) -> None:
        for index, depth in enumerate(self._added_layers):
            if layer < depth:
                for stream in ("float", "compressed"):
                    self._store[stream, index] = self._store[stream, index] + self._store[layer, index]

    def _contexts(self) -> Iterator[tuple[int, AttentionContext]]:
        return enumerate(map(self._decoder.context, self._layouts))


def with_solved(block: Block, projections: Iterable[str], plan: Plan, solution: Mapping[str, Quantized]) -> Block:
    names = {projection: block.full_name(projection) for projection in projections}
    return block.with_weights({short: solution[name].dequantized(plan[name]) for short, name in names.items()})
