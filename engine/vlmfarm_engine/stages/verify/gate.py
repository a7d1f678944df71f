"""The gate: run the saved bundle in each runtime that will serve it, and let the float model judge the answers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor

from vlmfarm_core.manifest import Check, RuntimeFigures
from vlmfarm_engine.models.graphs.compiled import can_run_bf16
from vlmfarm_engine.models.prompt import ANSWER_TOKENS, Prompt
from vlmfarm_engine.models.runtimes.genai_runner import serve_genai
from vlmfarm_engine.models.runtimes.graph_model import answer_text
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.models.runtimes.serving import NotFiniteError, Reply, Served, ServingError, Speed
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.stages.verify import cases
from vlmfarm_engine.stages.verify.budget import LONG_TOKENS, CheckBudget
from vlmfarm_engine.stages.verify.findings import check_result
from vlmfarm_engine.stages.verify.float_answers import FloatAnswers
from vlmfarm_engine.stages.verify.plausibility import STRETCH_TOKENS, has_far_off_stretch, implausibility, is_far_off
from vlmfarm_engine.stages.verify.runaways import Ending, count_runaways, faults, judge_ending

_TEXT_CASES = 2
_PAGED_RUNNER = "paged runner"

Serve = Callable[[Sequence[Sample], Sequence[int]], Served]


@dataclass(frozen=True)
class Case:
    sample: Sample
    prompt: Prompt
    """The float model's."""
    long: bool = False

    def __str__(self) -> str:
        return f"{len(self.prompt):,} tokens" + (" with a picture" if self.sample.pictures else "")


@dataclass(frozen=True)
class Outcome:
    check: Check
    figures: RuntimeFigures | None = None
    replies: Sequence[Reply] = ()
    runs: bool = True
    """False if the runtime cannot serve the bundle at all, which no precision would change."""


def genai_settings() -> dict[str, dict[str, str]]:
    """Each way to serve in GenAI, by name. The KV cache and the activations are quantized as the runtime likes."""
    settings = {"GenAI, PagedAttention": {"ATTENTION_BACKEND": "PA"}, "GenAI, SDPA": {"ATTENTION_BACKEND": "SDPA"}}
    if can_run_bf16():
        return {f"{name}, bf16": config | {"INFERENCE_PRECISION_HINT": "bf16"} for name, config in settings.items()}
    return settings


def failed_to_serve(name: str, error: ServingError | NotFiniteError) -> Outcome:
    if isinstance(error, NotFiniteError):
        return Outcome(check_result(name, ["the logits are not finite"], ""))
    return Outcome(check_result(name, [f"the runtime cannot serve the bundle: {error}"], ""), runs=False)


class Gate:
    def __init__(self, float_answers: FloatAnswers, budget: CheckBudget, pictured: Sample) -> None:
        """`pictured` is a built-in sample with one picture."""
        self._float, self._source, self._budget = float_answers, float_answers.family, budget
        self.cases = self._cases(pictured)
        self.pictured = next(case for case in self.cases if case.sample.pictures)
        # Where memory follows a picture's size, each runtime also serves a large one. Only its memory counts.
        self._large = [cases.phone_photo(pictured)] if self._source.prompter.keeps_picture_size else []
        self._judged: dict[tuple[int, tuple[int, ...], bool], tuple[Tensor, Ending]] = {}

    def _cases(self, pictured: Sample) -> list[Case]:
        """The short ones come first."""

        def case(sample: Sample, long: bool = False) -> Case:
            return Case(sample, self._float.model.embed(sample), long)

        chosen = [case(cases.SHORT), case(cases.MEDIUM)]
        if not self._budget.is_reduced:
            chosen.append(case(pictured))
        context = self._source.configs.context_length
        length = min(LONG_TOKENS, context - len(chosen[0].prompt) - min(ANSWER_TOKENS, context // 4))
        picture_tokens = self._source.prompter.encode(pictured)["input_ids"].shape[1]
        for pictures in self._budget.long_prompt_pictures:
            question = cases.long_question(self._source.prompter.tokenizer, length - pictures * picture_tokens)
            chosen.append(case(Sample((*pictured.pictures[:pictures], question)), long=True))
        return chosen

    def time_paged(self, runner: PagedRunner) -> RuntimeFigures:
        large = [] if runner.family.served_by_genai else self._large
        speed = runner.speed(self.pictured.sample, large)
        return _figures(f"{_PAGED_RUNNER}, {runner.decoder.precision}", self.pictured, speed, bool(large))

    def run_paged(self, runner: PagedRunner) -> Outcome:
        return self._try(_PAGED_RUNNER, runner.serve, self.cases, self.pictured, [])

    def run(self, runner: PagedRunner) -> Iterator[Outcome]:
        """Stops at the first runtime that fails."""
        if not runner.family.served_by_genai:
            yield self.run_paged(runner)
            return
        runner.release()
        chosen, large = self.cases, self._large
        for name, config in genai_settings().items():
            self._float.model.release()
            # The first request pays for the runtime's warm-up, so it is never the timed one.
            timed = next((index for index, case in enumerate(chosen) if case.sample.pictures), len(chosen) - 1)
            serve = partial(serve_genai, runner.family, config, timed=timed)
            outcome = self._try(name, serve, chosen, chosen[timed], large)
            yield outcome
            if not outcome.check.passed:
                return
            if self._budget.is_reduced:
                chosen, large = self.cases[:_TEXT_CASES], []

    def _try(self, name: str, serve: Serve, chosen: list[Case], timed: Case, large: list[Sample]) -> Outcome:
        samples = [case.sample for case in chosen]
        try:
            served = serve(samples + large, [self._float.bundle_limit(sample) for sample in samples] + [1] * len(large))
        except (ServingError, NotFiniteError) as error:
            return failed_to_serve(f"gate: {name}", error)
        replies = served.replies[: len(chosen)]
        scores, endings = zip(*(self._judge(index, reply) for index, reply in enumerate(replies)), strict=True)
        at_fault = faults(endings, self._float.ever_ran_away)
        problems = [
            f"on a prompt of {case} the answer {symptom}"
            for index, (case, reply) in enumerate(zip(chosen, replies, strict=True))
            if (symptom := self._symptom(reply, scores[index], endings[index] if index in at_fault else None))
        ]
        # Later tokens follow from earlier ones, most of all in a loop, and would hide a bad start.
        if not problems and is_far_off(torch.cat([own[:STRETCH_TOKENS] for own in scores]), share=1 / 4):
            problems.append(
                "the answers are far off: the float model finds over a quarter of their openings implausible"
            )
        pooled = torch.cat(scores)
        fine = (
            f"On prompts of {'; '.join(map(str, chosen))}: the float model finds {int((pooled <= 1).sum())} of "
            f"{len(pooled)} tokens plausible. {count_runaways(endings)}"
        )
        figures = _figures(name, timed, served.speed, bool(large)) if served.speed else None
        return Outcome(check_result(f"gate: {name}", problems, fine), figures, replies)

    def _judge(self, index: int, reply: Reply) -> tuple[Tensor, Ending]:
        """The float model reads each answer once, whichever runtimes give it."""
        key = (index, tuple(reply.tokens), reply.ended)
        if key not in self._judged:
            sample, end_tokens = self.cases[index].sample, self._source.prompter.end_tokens
            logits = self._float.logits(sample, reply)
            ending = judge_ending(self._float.reply(sample), reply, logits, end_tokens)
            self._judged[key] = implausibility(logits, reply, end_tokens), ending
        return self._judged[key]

    def _symptom(self, reply: Reply, scores: Tensor, runaway: Ending | None) -> str | None:
        text = answer_text(self._source, reply.tokens, with_markup=True)
        if not text and scores.max() > 1 / 2:
            return "is empty, and the float model's is not"
        if runaway:
            return f"{runaway.symptom}, and the float model's does not: {text[-60:]!r}"
        if has_far_off_stretch(scores):
            return f"is far from what the float model would say: {text[:60]!r}"
        return None


def _figures(name: str, case: Case, speed: Speed, with_phone_photo: bool) -> RuntimeFigures:
    return RuntimeFigures(
        runtime=name,
        prompt_tokens=len(case.prompt),
        pictures=len(case.sample.pictures),
        photo_megapixels=cases.PHONE_MEGAPIXELS if with_phone_photo else None,
        **asdict(speed),
    )
