"""How far a bundle, as it is served, is from its float model: on whole pictures and whole answers."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vlmfarm_core.manifest import Example, Quality
from vlmfarm_engine.models.divergence import compare_logits
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.models.prompt_lengths import with_lengths
from vlmfarm_engine.models.runtimes.graph_model import answer_text
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.models.runtimes.serving import Reply
from vlmfarm_engine.samples.sample import Sample, labelled_digest
from vlmfarm_engine.stages.verify.accuracy import choose_metric, measure_accuracy, word_score
from vlmfarm_engine.stages.verify.float_answers import FloatAnswers
from vlmfarm_engine.stages.verify.intervals import ratio_with_error
from vlmfarm_engine.stages.verify.runaways import Ending, faults, judge_ending, symptom_of, without_final_loop
from vlmfarm_engine.stages.verify.verdicts import Requirements, grade, verdict_range

# A round has at least this many samples, and up to twice as many if their prompts are short.
ROUND_SAMPLES, _ROUND_TOKENS = 4, 3000


@dataclass(frozen=True)
class Scored:
    sample: Sample
    example: Example
    ending: Ending
    divergence: float
    """The sum of the KL over the float model's answer."""
    same_choices: int
    tokens: int


@dataclass(frozen=True)
class Measurement:
    quality: Quality
    scored: list[Scored]
    runaways: list[str]
    """What is wrong with each answer that fails the bundle by its ending. They quote nothing of the samples."""
    passes_gate: bool = True
    """True if the gate was not tried."""


class QualityMeter:
    """Scores samples in rounds, until the intervals decide the verdict and the demands, or the samples run out.

    After `grading_tokens` prompt tokens, only undecided demands get further rounds.
    """

    def __init__(
        self,
        float_answers: FloatAnswers,
        samples: Sequence[Sample],
        dataset: str,
        requirements: Requirements,
        notice: Callable[[str], None] = lambda message: None,
        round_samples: int = ROUND_SAMPLES,
        grading_tokens: float = math.inf,
    ) -> None:
        self._grading_tokens = grading_tokens
        self._float, self._dataset, self._requirements, self._round_samples = (
            float_answers,
            dataset,
            requirements,
            round_samples,
        )
        labels = [sample.labels[0] for sample in samples if sample.labels]
        self._metric = choose_metric(labels, requirements.target.metric) if labels else None
        (self._samples,) = itertools.tee(with_lengths(float_answers.family, samples, notice), 1)

    @property
    def first_round(self) -> list[Sample]:
        return next(self._rounds())[0]

    def measure(self, runner: PagedRunner, on_progress: Callable[[str], None] = lambda message: None) -> Measurement:
        """Raises what the runner raises."""
        scored: list[Scored] = []
        prompt_tokens = 0
        for samples, tokens in self._rounds():
            on_progress(f"Scoring samples {len(scored) + 1} to {len(scored) + len(samples)} as served")
            if scored:
                runner.release_if_large()  # The float model is about to answer, with a graph of its own.
            scored += self._score(runner, samples)
            prompt_tokens += tokens
            measurement = self._summarise(scored, runner.decoder.precision)
            is_graded = measurement.quality.decided or prompt_tokens >= self._grading_tokens
            if measurement.runaways or (is_graded and self._requirements.are_decided(measurement.quality)):
                break
        return measurement

    def _rounds(self) -> Iterator[tuple[list[Sample], int]]:
        """The samples of each, and the tokens of their prompts."""
        samples, tokens = [], 0
        for sample, length in copy.copy(self._samples):
            samples.append(sample)
            tokens += length
            if len(samples) >= self._round_samples * (1 if tokens >= _ROUND_TOKENS else 2):
                yield samples, tokens
                samples, tokens = [], 0
        if samples:
            yield samples, tokens

    def _score(self, runner: PagedRunner, samples: list[Sample]) -> Iterator[Scored]:
        self._float.prepare(samples)
        replies = runner.serve(samples, [self._float.bundle_limit(sample) for sample in samples]).replies
        for sample, reply in zip(samples, replies, strict=True):
            float_reply = self._float.reply(sample)
            forced = without_final_loop(float_reply)
            tokens = self._float.tokens(sample)[: len(forced.tokens) + forced.ended]
            (actual,) = runner.logits([runner.embed(sample)], [tokens])
            divergence, same_choices = compare_logits(self._float.logits(sample, forced), actual)
            opinion = self._float.logits(sample, reply) if symptom_of(float_reply, reply) else None
            ending = judge_ending(float_reply, reply, opinion, runner.family.prompter.end_tokens)
            example = example_of(self._float.family, sample, float_reply, reply)
            yield Scored(sample, example, ending, divergence, same_choices, len(actual))

    def _summarise(self, scored: list[Scored], precision: str) -> Measurement:
        tokens = [one.tokens for one in scored]
        kl, kl_error = ratio_with_error([one.divergence for one in scored], tokens)
        kept, words = zip(*(word_score(one.example.float_answer, one.example.answer) for one in scored), strict=True)
        quality = Quality(
            kl=max(kl, 0),
            kl_error=kl_error,
            top1=sum(one.same_choices for one in scored) / sum(tokens),
            samples=len(scored),
            tokens=sum(tokens),
            dataset=self._dataset,
            digest=labelled_digest(one.sample for one in scored),
            inference_precision=precision,
            agreement=sum(kept) / sum(words),
            runaways=sum(one.ending.symptom is not None for one in scored),
        )
        if self._metric and (labelled := [one for one in scored if one.sample.labels]):
            quality.accuracy = measure_accuracy(
                self._metric,
                [one.sample.labels for one in labelled],
                [one.example.float_answer for one in labelled],
                [one.example.answer for one in labelled],
            )
        runaways = [
            f"the answer to scored sample {index + 1} {scored[index].ending.symptom}, and the float model's does not"
            for index in faults([one.ending for one in scored], self._float.ever_ran_away)
        ]
        quality.verdict = grade(quality, bool(runaways))
        quality.decided = bool(runaways) or len(set(verdict_range(quality))) == 1
        return Measurement(quality, scored, runaways)


def example_of(family: Family, sample: Sample, float_reply: Reply, reply: Reply) -> Example:
    return Example(
        question=sample.transcript,
        pictures=len(sample.pictures),
        float_answer=answer_text(family, float_reply.tokens, with_markup=True),
        answer=answer_text(family, reply.tokens, with_markup=True),
    )


def words_kept(example: Example) -> float:
    kept, words = word_score(example.float_answer, example.answer)
    return kept / words
