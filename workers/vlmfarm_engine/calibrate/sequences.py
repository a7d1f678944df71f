"""The calibration sequences: each prompt, followed by the float model's own answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from vlmfarm_engine.calibrate.choice import CalibrationSet
from vlmfarm_engine.calibrate.effort import Effort
from vlmfarm_engine.calibrate.prompts import calibration_prompt
from vlmfarm_engine.prompt import ANSWER_TOKENS, Prompt
from vlmfarm_engine.reference.batch import Batch
from vlmfarm_engine.reference.model import FloatModel
from vlmfarm_engine.sample import Sample

_TEMPERATURE = 0.8
_SAMPLES_AT_ONCE = 48
_FEW_SAMPLES = 4
# Every prompt starts alike, and nothing is predicted at image tokens.
_OPENING_TOKENS, _MINOR_WEIGHT = 5, 0.3


@dataclass(frozen=True)
class Sequences:
    """Holds tokens alone. Embeddings come from the model's cache, a few samples at a time."""

    model: FloatModel
    chosen: CalibrationSet
    answers: list[list[list[int]]]
    tokens: int

    def batches(self) -> Iterator[tuple[Batch, bool]]:
        """Each with whether it is held out."""
        samples = self.chosen.samples
        for is_held_out in (False, True):
            indexes = [index for index in range(len(samples)) if self.chosen.is_held_out(index) == is_held_out]
            for start, prompts in _prompts(self.model, [samples[index] for index in indexes]):
                answers = [self.answers[index] for index in indexes[start : start + len(prompts)]]
                yield from ((batch, is_held_out) for batch in self.model.batches(prompts, answers))


def write_sequences(
    model: FloatModel, chosen: CalibrationSet, effort: Effort, context_length: int, on_progress: Callable[[float], None]
) -> Sequences:
    samples = chosen.samples

    def advance(start: int, count: int, share: float) -> None:
        on_progress((start + count * share) / len(samples))

    answers, tokens = [], 0
    for start, prompts in _prompts(model, samples):
        heard = partial(advance, start, len(prompts))
        drawn = model.draw_answers(prompts, effort.answers, ANSWER_TOKENS, _TEMPERATURE, heard)
        for prompt, own in zip(prompts, drawn, strict=True):
            answers.append(_kept([answer[: context_length - len(prompt)] for answer in own], effort.answer_tokens))
            tokens += sum(len(answer) - 1 for answer in answers[-1])
        tokens += sum(map(len, prompts))
    return Sequences(model, chosen, answers, tokens)


def scarcity_notice(sequences: Sequences, given_samples: int) -> str | None:
    widest = max(block.weight(block.writer).shape[1] for block in sequences.model.decoder.layers[0])
    distinct = len(sequences.chosen.own)
    if distinct >= _FEW_SAMPLES and sequences.tokens >= widest:
        return None
    return (
        f"Calibration has {distinct} distinct samples of {given_samples}, with {sequences.tokens:,} tokens for layers "
        f"up to {widest:,} wide. Its Hessians are singular or nearly so, and stronger damping solves them. "
        "More samples would lower the error, unless the method is `fast`, which takes only the first few."
    )


def token_weights(batch: Batch) -> Tensor:
    """How much each token's error counts."""
    opening = torch.cat([torch.arange(length) < _OPENING_TOKENS for length in batch.layout.lengths])
    return torch.where(batch.is_image | opening, _MINOR_WEIGHT, 1.0)


def _kept(answers: list[list[int]], most_tokens: int) -> list[list[int]]:
    """Whole answers, each once. A second long answer adds less than it costs."""
    kept = answers[:1]
    for answer in answers[1:]:
        if answer not in kept and sum(map(len, kept)) + len(answer) <= most_tokens:
            kept.append(answer)
    return kept


def _prompts(model: FloatModel, samples: Sequence[Sample]) -> Iterator[tuple[int, list[Prompt]]]:
    for start in range(0, len(samples), _SAMPLES_AT_ONCE):
        yield start, [calibration_prompt(model, sample) for sample in samples[start : start + _SAMPLES_AT_ONCE]]
