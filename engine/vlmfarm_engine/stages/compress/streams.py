"""Passes the calibration tokens through the float model and the compressed one side by side, a step at a time.

Each projection is fitted to give the float model's outputs from the compressed model's inputs, so it makes up for the
errors of the layers before it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from vlmfarm_engine.models.experts import DOWN, GATE, UP
from vlmfarm_engine.models.float_model.batch import Batch, Layout
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.float_model.layer import DecoderLayer, Forwards, LayerCall
from vlmfarm_engine.models.float_model.structure import BlockOutput, RoutedExperts, SharedInput
from vlmfarm_engine.models.graphs.weights import HEAD
from vlmfarm_engine.stages.calibrate.sequences import token_weights
from vlmfarm_engine.stages.compress.experts import RoutedTokens, solve_experts
from vlmfarm_engine.stages.compress.plan import Plan
from vlmfarm_engine.stages.compress.solver.fitting import Fitter
from vlmfarm_engine.stages.compress.solver.moments import TokenBatch
from vlmfarm_engine.stages.compress.solver.quantized import Quantized
from vlmfarm_engine.system.scratch import SpillStore

Solution = dict[str, Quantized]
"""By the projection's full name."""


def with_solved(layer: DecoderLayer, plan: Plan, solution: Mapping[str, Quantized]) -> DecoderLayer:
    solved = layer.weights.keys() & solution.keys()
    return replace(layer, replaced={name: cache(partial(solution[name].dequantized, plan[name])) for name in solved})


class _Stream:
    """One model's activations for every batch: the next layer's input, and the outputs of its finished blocks.

    To reach a projection, the layer runs again from its start, with those outputs in place of the blocks.
    """

    def __init__(self, store: SpillStore) -> None:
        self._store = store
        self._calls: list[list[LayerCall]] = []
        self.finished: list[BlockOutput] = []

    def add(self, hidden: Tensor, calls: list[LayerCall]) -> None:
        """The calls' inputs are in the store already."""
        self._store[self, len(self._calls)] = hidden
        self._calls.append([replace(call, inputs=dict.fromkeys(call.inputs, torch.empty(0))) for call in calls])

    def hidden(self, batch: int) -> Tensor:
        return self._store[self, batch]

    def residual(self, batch: int) -> Tensor:
        """With what the finished blocks have added to it directly."""
        added = (self._store[self, batch, place] for place, step in enumerate(self.finished) if step.adds_to_residual)
        return sum((own.flatten(0, -2) for own in added), self.hidden(batch))

    def inputs_of(self, layer: DecoderLayer, name: str, batch: int) -> tuple[Tensor, ...]:
        return layer.inputs_of(name, self.hidden(batch), self._call(layer, batch), self._known(batch))

    def next_output(self, batch: int) -> Tensor:
        return self._store[self, batch, len(self.finished)].flatten(0, -2)

    def set_next_output(self, batch: int, output: Tensor) -> None:
        self._store[self, batch, len(self.finished)] = output

    def advance(self, layer: DecoderLayer) -> None:
        for batch in range(len(self._calls)):
            self._store[self, batch] = layer.run(self.hidden(batch), self._call(layer, batch), self._known(batch))
        self.finished = []

    def _call(self, layer: DecoderLayer, batch: int) -> LayerCall:
        call = self._calls[batch][layer.index]
        return replace(call, inputs={name: self._store[name, batch, layer.index] for name in call.inputs})

    def _known(self, batch: int) -> Forwards:
        def stored(place: int, /, *_: Any, **__: Any) -> Any:
            output = self._store[self, batch, place]
            return (output, None) if self.finished[place].returns_pair else output

        return {step.block: partial(stored, place) for place, step in enumerate(self.finished)}


class ActivationStreams:
    """`batches` come with whether they are held out."""

    def __init__(
        self, decoder: FloatDecoder, batches: Iterable[tuple[Batch, bool]], store: SpillStore, beams: int
    ) -> None:
        self._decoder, self._store = decoder, store
        self._float, self._compressed = _Stream(store), _Stream(store)
        self._layouts: list[Layout] = []
        self._weights: list[Tensor] = []
        held_out = {}
        for index, (batch, is_held_out) in enumerate(batches):
            if is_held_out:
                held_out[index] = batch.layout.lengths
            self._layouts.append(batch.layout)
            self._weights.append(token_weights(batch))
            for stream in (self._float, self._compressed):  # Each has its own place for keys that layers share.
                hidden, calls = decoder.start(batch.embeds, batch.layout, batch.layer_inputs)
                stream.add(hidden, calls)
            for layer, call in enumerate(calls):
                for name, tensor in call.inputs.items():
                    store[name, index, layer] = tensor.clone()
        self._batches = range(len(self._layouts))
        self._fitter = Fitter([index for index in self._batches if index not in held_out], held_out, beams)

    def solve(self, index: int, plan: Plan) -> Solution:
        """Solves the next layer, and moves both streams past it."""
        layer, solution = self._decoder.layers[index], Solution()
        for step in self._decoder.structure[index].steps:
            match step:
                case SharedInput():
                    solution |= self._solve_shared_input(step, layer, plan, solution)
                case BlockOutput():
                    solution |= self._solve_block_output(step, layer, plan, solution)
                case RoutedExperts():
                    solution |= self._solve_experts(step, layer, plan, solution)
        self.replay(index, plan, solution)
        return solution

    def replay(self, index: int, plan: Plan, solution: Solution) -> None:
        """Moves the streams past a solved layer. They end bit for bit the same, whenever it was solved."""
        self._float.advance(layer := self._decoder.layers[index])
        self._compressed.advance(with_solved(layer, plan, solution))

    def solve_head(self, plan: Plan) -> Solution:
        """After the last layer. Only the tokens that predict an answer's count."""

        def tokens(batch: int) -> TokenBatch:
            inputs, exact = (self._decoder.norm(stream.hidden(batch)) for stream in (self._compressed, self._float))
            return TokenBatch(inputs, exact - inputs, self._weights[batch] * self._layouts[batch].predicts)

        return {HEAD: self._fitter.solve_shared_input(tokens, [self._decoder.head.weight], [plan[HEAD]])[0]}

    def _solve_shared_input(self, step: SharedInput, layer: DecoderLayer, plan: Plan, solution: Solution) -> Solution:
        compressed = with_solved(layer, plan, solution)

        def tokens(batch: int) -> TokenBatch:
            (inputs,) = self._compressed.inputs_of(compressed, step.names[0], batch)
            (exact,) = self._float.inputs_of(layer, step.names[0], batch)
            return TokenBatch(inputs.flatten(0, -2), (exact - inputs).flatten(0, -2), self._weights[batch])

        weights, grids = [layer.weights[name] for name in step.names], [plan[name] for name in step.names]
        return dict(zip(step.names, self._fitter.solve_shared_input(tokens, weights, grids), strict=True))

    def _solve_block_output(self, step: BlockOutput, layer: DecoderLayer, plan: Plan, solution: Solution) -> Solution:
        name, bias = step.name, layer.part(step.name).bias
        self._run_up_to(name, layer, with_solved(layer, plan, solution))

        def tokens(batch: int) -> TokenBatch:
            wanted = self._float.next_output(batch)
            if step.adds_to_residual:
                wanted = wanted + self._float.residual(batch) - self._compressed.residual(batch)
            inputs = self._store["mixed", batch].flatten(0, -2)
            return TokenBatch(inputs, wanted if bias is None else wanted - bias, self._weights[batch])

        solved = {name: self._fitter.solve_for_outputs(tokens, layer.weights[name], plan[name], step.source_rows)}
        compressed = with_solved(layer, plan, solved)
        for batch in self._batches:
            self._compressed.set_next_output(batch, compressed.project(name, self._store["mixed", batch]))
        for stream in (self._float, self._compressed):
            stream.finished.append(step)
        if step.source:
            folded = solution[step.source].output_scales.index_copy(0, step.source_rows, solved[name].input_scales)
            solved[step.source] = replace(solution[step.source], output_scales=folded)
        return solved

    def _run_up_to(self, name: str, layer: DecoderLayer, compressed: DecoderLayer) -> None:
        """The float stream goes through this projection, and the compressed one stops before it."""
        for batch in self._batches:
            self._float.set_next_output(batch, layer.project(name, self._float.inputs_of(layer, name, batch)[0]))
            (self._store["mixed", batch],) = self._compressed.inputs_of(compressed, name, batch)

    def _solve_experts(self, step: RoutedExperts, layer: DecoderLayer, plan: Plan, solution: Solution) -> Solution:
        compressed, names = with_solved(layer, plan, solution), {own: f"{step.name}.{own}" for own in (GATE, UP, DOWN)}
        sizes = list(map(len, self._weights))
        inputs, exact = self._store.zeros(2, sum(sizes), layer.shape(names[GATE])[1])
        routes = []
        for batch, own, float_own in zip(self._batches, inputs.split(sizes), exact.split(sizes), strict=True):
            own[:], *route = self._compressed.inputs_of(compressed, step.name, batch)
            float_own[:] = self._float.inputs_of(layer, step.name, batch)[0]
            routes.append(route)
        is_held_out = torch.tensor([batch in self._fitter.held_out for batch in self._batches])
        solved = solve_experts(
            RoutedTokens(
                inputs,
                exact,
                torch.cat(self._weights),
                is_held_out.repeat_interleave(torch.tensor(sizes)),
                *map(torch.cat, zip(*routes, strict=True)),
            ),
            {own: layer.weights[name] for own, name in names.items()},
            layer.part(step.name).act_fn,
            {own: plan[name] for own, name in names.items()},
            self._fitter.beams,
        )
        return {names[own]: one for own, one in solved.items()}
