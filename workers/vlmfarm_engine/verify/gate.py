"""The gate: run the saved bundle as it will be served, and let the float model judge the answers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmfarm_core.manifest import Check, RuntimeFigures
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.prompt import Model, Prompt
from vlmfarm_engine.runtime.genai_runner import serve_genai
from vlmfarm_engine.runtime.graph_model import answer_text
from vlmfarm_engine.runtime.graphs import core
from vlmfarm_engine.runtime.paged_runner import serve_paged
from vlmfarm_engine.runtime.serving import NotFiniteError, Reply, Served, ServingError
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.verify import cases
from vlmfarm_engine.verify.budget import Budget
from vlmfarm_engine.verify.quality import IMAGE_TOKENS, release
from vlmfarm_engine.verify.symptoms import ends_in_loop, is_far_off, surprises
from vlmfarm_engine.verify.verdict import conclude

_TIMED_CASE = 1  # The first pays for the runtime's warm-up.
_TEXT_CASES = 2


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


def serving_settings(by_genai: bool) -> dict[str, dict[str, str]]:
    """Each way to serve, by name. The KV cache and the activations are quantized as the runtime likes."""
    settings: dict[str, dict[str, str]] = {"paged runner": {}}
    if by_genai:
        settings = {"GenAI, PagedAttention": {"ATTENTION_BACKEND": "PA"}, "GenAI, SDPA": {"ATTENTION_BACKEND": "SDPA"}}
    if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        return {f"{name}, bf16": config | {"INFERENCE_PRECISION_HINT": "bf16"} for name, config in settings.items()}
    return settings


class Gate:
    def __init__(self, reference: Model, source: Family, budget: Budget, pictured: Sample) -> None:
        """`pictured` is a built-in sample with one picture."""
        self._reference, self._source, self._budget = reference, source, budget
        self._image_tokens = None if source.served_by_genai else IMAGE_TOKENS
        self.answer_tokens = 16 if budget.frugal else 24
        self.cases = self._cases(cases.with_thumbnail(pictured) if source.served_by_genai else pictured)
        self._judged: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        self._float_loops: dict[int, bool] = {}
        release(reference)

    def _cases(self, pictured: Sample) -> list[Case]:
        """The short ones come first."""

        def case(sample: Sample, long: bool = False) -> Case:
            return Case(sample, self._reference.embed(sample, self._image_tokens), long)

        chosen = [case(cases.SHORT), case(cases.MEDIUM)]
        if not self._budget.frugal:
            chosen.append(case(pictured))
        context = getattr(self._source.text_config, "max_position_embeddings", 2 * cases.LONG_TOKENS)
        length = min(cases.LONG_TOKENS, context - len(chosen[0].prompt) - self.answer_tokens)
        picture_tokens = self._source.encode(pictured, self._image_tokens)["input_ids"].shape[1]
        for pictures in self._budget.long_cases(length):
            question = cases.long_question(self._source.tokenizer, length - pictures * picture_tokens)
            chosen.append(case(Sample((*pictured.pictures[:pictures], question)), long=True))
        return chosen

    def run(self, bundle: Family, kl: float) -> list[Outcome]:
        """Stops at the first runtime that fails. `kl` is the error of the bundle's weights alone."""
        self._judged.clear()
        outcomes: list[Outcome] = []
        for name, config in serving_settings(bundle.served_by_genai).items():
            chosen = self.cases[:_TEXT_CASES] if outcomes and self._budget.frugal else self.cases
            outcomes.append(self._try(bundle, name, config, chosen, kl))
            release(self._reference)
            if not outcomes[-1].check.passed:
                break
        return outcomes

    def _try(self, bundle: Family, name: str, config: dict[str, str], chosen: list[Case], kl: float) -> Outcome:
        samples = [case.sample for case in chosen]
        try:
            if bundle.served_by_genai:
                served = serve_genai(bundle, config, samples, self.answer_tokens)
            else:
                served = serve_paged(bundle, config, samples, self.answer_tokens, self._image_tokens)
        except ServingError as error:
            return Outcome(conclude(f"gate: {name}", [f"the runtime cannot serve the bundle: {error}"], ""), runs=False)
        except NotFiniteError:
            return Outcome(conclude(f"gate: {name}", ["the logits are not finite"], ""))
        surprise = self._surprises(served.replies, kl)
        problems = [
            f"on a prompt of {case} the answer {symptom}"
            for index, case in enumerate(chosen)
            if (symptom := self._symptom(index, served.replies[index], surprise[index]))
        ]
        pooled = torch.cat(surprise)
        plausible = f"the float model finds {int((pooled <= 1).sum())} of {len(pooled)} tokens plausible"
        if not problems and is_far_off(pooled, share=1 / 4):
            problems.append(f"the answers are far off: {plausible}")
        fine = f"On prompts of {'; '.join(map(str, chosen))}: {plausible}."
        return Outcome(conclude(f"gate: {name}", problems, fine), self._figures(name, served), served.replies)

    def _surprises(self, replies: Sequence[Reply], kl: float) -> list[Tensor]:
        """One pass of the float model, over the answers that it has not seen from another runtime."""
        end_tokens = self._source.end_tokens
        keys = [
            (index, (*reply.tokens, *[min(end_tokens, default=0)] * reply.ended)) for index, reply in enumerate(replies)
        ]
        if new := [key for key in keys if key not in self._judged]:
            logits = self._reference.logits(
                [self.cases[index].prompt for index, _ in new], [answer for _, answer in new]
            )
            for key, rows in zip(new, logits, strict=True):
                self._judged[key] = surprises(rows, replies[key[0]], end_tokens, kl)
        return [self._judged[key] for key in keys]

    def _symptom(self, index: int, reply: Reply, surprise: Tensor) -> str | None:
        text = answer_text(self._source, reply.tokens)
        if not text and surprise.max() > 1 / 2:
            return "is empty, and the float model's is not"
        # Once in a loop, the float model would go on with it too. What counts is the way in.
        looping = not reply.ended and ends_in_loop(reply.tokens)
        if looping and surprise.max() > 3 / 2 and not self._float_model_loops(index):
            return f"repeats itself, and the float model's does not: {text[-60:]!r}"
        if is_far_off(surprise, share=1 / 2):
            return f"is far from what the float model would say: {text[:60]!r}"
        return None

    def _float_model_loops(self, index: int) -> bool:
        if index not in self._float_loops:
            (answer,) = self._reference.answer([self.cases[index].prompt], self.answer_tokens)
            self._float_loops[index] = ends_in_loop(answer)
        return self._float_loops[index]

    def _figures(self, name: str, served: Served) -> RuntimeFigures:
        tokens = sum(len(reply.tokens) + reply.ended - 1 for reply in served.replies)
        seconds = sum(reply.seconds - reply.first_token_seconds for reply in served.replies)
        return RuntimeFigures(
            runtime=name,
            prompt_tokens=len(self.cases[_TIMED_CASE].prompt),
            first_token_seconds=served.replies[_TIMED_CASE].first_token_seconds,
            tokens_per_second=tokens / seconds if tokens and seconds > 0 else None,
            memory=served.memory,
        )
