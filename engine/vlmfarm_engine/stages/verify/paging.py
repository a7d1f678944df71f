"""Checks that paged/ is the stateful graph, with every attention layer paged."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from vlmfarm_core.manifest import Check
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.graphs.compiled import EXACT, core, thread_settings
from vlmfarm_engine.models.prompt import Prompt, concatenate, continuation
from vlmfarm_engine.models.runtimes.decoders import PagedDecoder
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.models.runtimes.paged_loader import PAGED_GRAPH, read_paged_model
from vlmfarm_engine.stages.paged_attention import paged_attention_nodes
from vlmfarm_engine.stages.verify.findings import check_result
from vlmfarm_engine.system.errors import error_tail

# A cache block holds 32 tokens: one sequence starts a new block in prefill, and the other while it decodes.
_LENGTHS = (37, 31)
_DECODE_STEPS = 3
_LARGEST_GAP = 50
_ROUNDING, _MOST_ERROR = 2e-5, 1e-3


def check_paged_nodes(bundle: Path, attention_layers: int) -> Check:
    try:
        paged = len(paged_attention_nodes(read_paged_model(core, bundle)))
    except (RuntimeError, KeyError, ValueError) as error:
        return check_result("paged nodes", [f"{PAGED_GRAPH} does not load: {error_tail(error)}"], "")
    detail = f"{PAGED_GRAPH} has {paged} PagedAttention nodes for {attention_layers} attention layers."
    return Check(name="paged nodes", passed=paged == attention_layers, detail=detail)


@dataclass(frozen=True)
class PagingProbe:
    """Two sequences and the stateful graph's logits for them, so that only one graph is compiled at a time."""

    steps: list[list[Prompt]]
    """[sequence][step]: a prompt, then single tokens."""
    expected: Tensor
    """[sequences, steps, vocabulary]."""
    tolerance: float

    @classmethod
    def record(cls, stateful: GraphModel, like: Prompt) -> PagingProbe:
        """`like` is a prompt with a picture, and gives the number of position axes and of layer inputs."""
        generator = torch.Generator().manual_seed(0)
        steps = [_sequence(stateful, like, length, generator) for length in _LENGTHS]
        expected = torch.stack([_run(stateful, sequence) for sequence in steps])
        # Positions hardly move the logits of some models, so ask what wrong ones would cost this model.
        prompt = steps[-1][0]
        unplaced = _run(stateful, [replace(prompt, positions=torch.zeros_like(prompt.positions))])
        cost = float(_error(unplaced[0], expected[-1, 0]))
        return cls(steps, expected, min(max(cost / 1000, _ROUNDING), _MOST_ERROR))

    def check(self, bundle: Family) -> Check:
        try:
            decoder = PagedDecoder(bundle, thread_settings() | EXACT)
            decoder.start(*(length + _DECODE_STEPS for length in _LENGTHS))
            batches = ((dict(enumerate(map(len, step))), concatenate(step)) for step in zip(*self.steps, strict=True))
            actual = torch.cat([decoder.feed_batch(*batch) for batch in batches], dim=1)
        except (RuntimeError, ValueError) as error:
            return check_result("paged logits", [f"{PAGED_GRAPH} does not run: {error_tail(error)}"], "")
        errors = _error(actual, self.expected)
        prefill, decode = float(errors[:, 0].max()), float(errors[:, 1:].max())
        figures = f"{prefill:.1e} in prefill and {decode:.1e} in decode (limit {self.tolerance:.1e})"
        wrong = not (prefill <= self.tolerance and decode <= self.tolerance)
        problem = (
            f"the paged graph's logits differ from the stateful graph's by {figures}: its positions or cache are wrong"
        )
        fine = f"With two sequences in one batch, they differ from the stateful graph's by {figures}."
        return check_result("paged logits", [problem] if wrong else [], fine)


def _sequence(model: GraphModel, like: Prompt, length: int, generator: torch.Generator) -> list[Prompt]:
    """Each axis counts up in uneven steps of its own, so a graph that drops, swaps or recounts axes is far off."""
    words = model.family.prompter.tokenizer.encode(
        "A quick brown fox jumps over the lazy dog, and runs home.", add_special_tokens=False
    )
    picks = torch.randint(len(words), (length + _DECODE_STEPS,), generator=generator)
    embeds = model.embed_tokens([words[pick] for pick in picks])
    positions = torch.randint(1, _LARGEST_GAP, (len(like.positions), length), generator=generator).cumsum(1)
    is_image = torch.zeros(length, dtype=torch.bool)
    is_image[length // 4 : length // 2] = True
    layer_inputs = None
    if like.layer_inputs is not None:
        noise = torch.randn(len(like.layer_inputs), length, embeds.shape[1], generator=generator)
        layer_inputs = noise * embeds.std() * is_image[:, None]
    steps = [Prompt(embeds[:length], positions, is_image, layer_inputs)]
    for token in embeds[length:]:
        steps.append(continuation(steps[-1], token[None]))
    return steps


def _run(model: GraphModel, steps: list[Prompt]) -> Tensor:
    model.decoder.start(sum(map(len, steps)))
    return torch.cat([model.decoder.feed(step) for step in steps])


def _error(actual: Tensor, expected: Tensor) -> Tensor:
    """The spread of the difference, as a share of the logits' own."""
    return (actual - expected).std(-1) / expected.std(-1).clamp(min=1e-12)
