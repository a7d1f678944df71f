"""How much an error in each output of each projection moves the model's predictions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import kl_div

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
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    random = torch.Generator().manual_seed(0)

    def watch(name: str, output: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            totals[name] = totals[name] + gradient.flatten(0, -2).square().sum(0)

        output.register_hook(add)

    decoder = sequences.model.decoder
    for batch, _ in islice(sequences.batches(), _BATCHES):
        context = decoder.context(batch.layout)
        # Only the layers' inputs are kept. Each layer is run again on the way back, so memory follows one layer.
        with SpillStore(scratch) as store:
            hidden = batch.embeds
            for index in range(len(decoder.layers)):
                store[index] = hidden
                hidden = decoder.run_layer(index, hidden, context, batch.layer_inputs)
            gradient = _score_gradient(decoder, batch, hidden, random, watch)
            for index in reversed(range(len(decoder.layers))):
                with torch.enable_grad():
                    hidden = inputs = store[index].detach().requires_grad_()
                    for block in decoder.layers[index]:
                        hidden = replace(block, observe=watch)(hidden, context)
                    (gradient,) = torch.autograd.grad(hidden, inputs, gradient)
    return dict(totals)


def layers_divergence(sequences: Sequences, plan: Plan, solution: Solution) -> float:
    """The KL that the solved layers really add, without the head, summed over the tokens of `output_sensitivities`."""
    decoder, total = sequences.model.decoder, 0.0
    for batch, _ in islice(sequences.batches(), _BATCHES):
        hidden, context = batch.embeds, decoder.context(batch.layout)
        for index, layer in enumerate(decoder.layers):
            for block in layer:
                hidden = with_solved(block, block.projections, plan, solution)(hidden, context)
            if index < len(batch.layer_inputs):
                hidden = hidden + batch.layer_inputs[index]
        streams = hidden, decoder.run(batch.embeds, batch.layout, batch.layer_inputs)
        actual, expected = (decoder.logits(stream[batch.layout.predicts]).log_softmax(-1) for stream in streams)
        total += float(kl_div(actual, expected, reduction="sum", log_target=True))
    return total


def _score_gradient(
    decoder: FloatDecoder, batch: Batch, hidden: Tensor, random: torch.Generator, watch: Callable[[str, Tensor], None]
) -> Tensor:
    """The gradient of the log-probability of tokens that are drawn from the model itself."""
    with torch.enable_grad():
        hidden = hidden.detach().requires_grad_()
        watch(HEAD, logits := decoder.logits(hidden[batch.layout.predicts]))
        log_probabilities = logits.log_softmax(-1)
        drawn = torch.multinomial(log_probabilities.detach().exp(), 1, generator=random)
        return torch.autograd.grad(log_probabilities.gather(1, drawn).sum(), hidden)[0]
