"""How much an error in each output of each projection moves the model's predictions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from vlmfarm_engine.models.divergence import compare_logits
from vlmfarm_engine.models.float_model.batch import Batch
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.graphs.weights import HEAD
from vlmfarm_engine.stages.calibrate.sequences import Sequences
from vlmfarm_engine.stages.compress.plan import Plan
from vlmfarm_engine.stages.compress.streams import Solution, with_solved
from vlmfarm_engine.system.scratch import SpillStore

_BATCHES = 6


def output_sensitivities(sequences: Sequences, scratch: Path) -> dict[str, Tensor]:
    """For each projection, the diagonal F [outputs] of the Fisher information of its outputs y.

        F[o] = Σ over tokens of (∂ log p(t) / ∂ y[o])², with each t drawn from the model itself

    An error e in the outputs raises the KL by about ½ Σ F[o] e[o]².
    """
    decoder, random = sequences.model.decoder, torch.Generator().manual_seed(0)
    totals = {
        name: torch.zeros(shape[0]) for name, shape in (decoder.shapes | {HEAD: decoder.head.weight.shape}).items()
    }

    def watch(name: str, output: Tensor, rows: slice = slice(None)) -> None:
        def add(gradient: Tensor) -> None:
            totals[name][rows] += gradient.flatten(0, -2).square().sum(0)

        output.register_hook(add)

    for batch, _ in islice(sequences.batches(), _BATCHES):
        hidden, calls = decoder.start(batch.embeds, batch.layout, batch.layer_inputs)
        # Only the layers' inputs are kept. Each layer is run again on the way back, so memory follows one layer.
        with SpillStore(scratch) as store:
            for layer in decoder.layers:
                store[layer.index] = hidden
                hidden = layer.run(hidden, calls[layer.index])
            gradient = _score_gradient(decoder, batch, hidden, random, watch)
            for layer in reversed(decoder.layers):
                with torch.enable_grad():
                    inputs = store[layer.index].detach().requires_grad_()
                    hidden = replace(layer, observe=watch).run(inputs, calls[layer.index])
                    (gradient,) = torch.autograd.grad(hidden, inputs, gradient)
    return totals


def layers_divergence(sequences: Sequences, plan: Plan, solution: Solution) -> float:
    """The KL that the solved layers really add, without the head, summed over the tokens of `output_sensitivities`."""
    decoder, total = sequences.model.decoder, 0.0
    for batch, _ in islice(sequences.batches(), _BATCHES):
        solved = (with_solved(layer, plan, solution) for layer in decoder.layers)
        streams = (decoder.run(batch.embeds, batch.layout, batch.layer_inputs, own) for own in (None, solved))
        total += compare_logits(*(decoder.logits(stream[batch.layout.predicts]) for stream in streams))[0]
    return total


def _score_gradient(
    decoder: FloatDecoder, batch: Batch, hidden: Tensor, random: torch.Generator, watch: Callable[[str, Tensor], None]
) -> Tensor:
    """The gradient of the log-probability of tokens that are drawn from the model itself."""
    with torch.enable_grad():
        hidden = hidden.detach().requires_grad_()
        log_probabilities = decoder.logits(hidden[batch.layout.predicts], partial(watch, HEAD)).log_softmax(-1)
        drawn = torch.multinomial(log_probabilities.detach().exp(), 1, generator=random)
        return torch.autograd.grad(log_probabilities.gather(1, drawn).sum(), hidden)[0]
