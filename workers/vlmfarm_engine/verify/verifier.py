"""Run the checks in order of cost, and stop at the first kind that fails."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch

from vlmfarm_core.manifest import Check, Example, Quality
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.prompt import Model
from vlmfarm_engine.runtime.graph_model import GraphModel, answer_text
from vlmfarm_engine.runtime.graphs import EXACT
from vlmfarm_engine.runtime.serving import Reply
from vlmfarm_engine.samples import Selection, builtin_checks
from vlmfarm_engine.verify import cases
from vlmfarm_engine.verify.budget import Budget
from vlmfarm_engine.verify.files import check_files, check_processor, check_tokenizers
from vlmfarm_engine.verify.gate import Gate
from vlmfarm_engine.verify.paging import PagingProbe, check_paged_nodes
from vlmfarm_engine.verify.quality import ANSWER_TOKENS, IMAGE_TOKENS, QualityMeter
from vlmfarm_engine.verify.verdict import TARGET_CHECK, Verdict
from vlmfarm_engine.verify.weights import check_magnitudes, check_precision, read_weights

DEFAULT_MAX_KL = 1.0
"""Plain int4 rounding costs a very small model 0.2 to 0.4. Past this floor it is another model."""

_OWN_EXAMPLES = 3


class Verifier:
    """Keeps the float model's side of every check, so that `run` costs less after a repair."""

    def __init__(
        self,
        reference: Model,
        source: Family,
        float_export: Path,
        spec: CompressionSpec,
        selection: Selection,
        on_progress: Callable[[float, str], None] = lambda share, message: None,
    ) -> None:
        self._reference = reference
        self._source = source
        self._float_export = float_export
        self._spec = spec
        self._selection = selection
        self._on_progress = on_progress
        self._builtin = builtin_checks(1)[0]

    def run(self, bundle: Path) -> Verdict:
        """Raises only for what is no fault of the bundle: a full disk, too little memory or a broken float model."""
        verdict = Verdict()
        self._on_progress(0.0, "Checking the saved files")
        for check in self._structure(bundle):
            verdict.checks.append(check)
            if not check.passed:
                return verdict
        family = open_family(bundle)
        own_answers = self._run_exactly(family, verdict)
        if verdict.passed:
            replies = self._run_gate(family, verdict)
            if verdict.passed:
                self._add_examples(verdict, replies, own_answers)
        return verdict

    @cached_property
    def meter(self) -> QualityMeter:
        """Measures the manifest's figure. With a target it takes every verification sample."""
        samples, answer_tokens = self._selection.verification, ANSWER_TOKENS
        if self._spec.quality.max_kl is None and self._budget.frugal:
            samples, answer_tokens = [samples[0], cases.SHORT, cases.MEDIUM], self._gate.answer_tokens
        elif self._spec.quality.max_kl is None:
            tokens = self._source.encode(samples[0], IMAGE_TOKENS)["input_ids"].shape[1] + answer_tokens
            samples = samples[: self._budget.quality_samples(tokens)]
        shown = [case.prompt for case in self._gate.cases if not case.long]
        return QualityMeter(self._reference, samples, answer_tokens, asides=shown)

    @cached_property
    def _budget(self) -> Budget:
        return Budget.of(read_weights(self._float_export), torch.get_num_threads())

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self._reference, self._source, self._budget, self._builtin)

    def _structure(self, bundle: Path) -> Iterator[Check]:
        yield check_files(bundle, self._float_export)
        weights = read_weights(bundle)
        yield check_precision(weights, self._spec.quantization)
        yield check_magnitudes(weights, read_weights(self._float_export))
        yield check_paged_nodes(bundle, self._source.text_config.num_hidden_layers)
        yield check_processor(bundle, self._source, self._builtin, IMAGE_TOKENS)
        yield check_tokenizers(bundle, self._source)

    def _run_exactly(self, family: Family, verdict: Verdict) -> list[list[int]]:
        """The checks with the runtime's own rounding off. Gives the answers to the user's samples that may be shown."""
        self._on_progress(0.05, "Asking the float model")
        meter = self.meter
        pictured = next(case.prompt for case in self._gate.cases if case.sample.pictures)
        self._on_progress(0.35, "Measuring quality")
        model = GraphModel(family, EXACT)
        try:
            verdict.quality = meter.measure(model)
            probe = PagingProbe.record(model, pictured)
            shown = _OWN_EXAMPLES if self._spec.quality.publish_samples else 0
            own_answers = model.answer(meter.embed(model)[:shown], meter.answer_tokens)
        finally:
            model.release()
        if verdict.quality.kl == float("inf"):
            verdict.checks.append(Check(name="quality", passed=False, detail="The bundle's logits are not finite."))
            return []
        self._on_progress(0.55, "Comparing the paged graph with the stateful one")
        verdict.checks.append(probe.check(family.folder))
        if verdict.passed:
            verdict.checks.append(self._check_quality(verdict.quality))
            verdict.repairable = not verdict.passed
        return own_answers

    def _check_quality(self, quality: Quality) -> Check:
        target = self._spec.quality.max_kl
        name, limit = ("quality floor", DEFAULT_MAX_KL) if target is None else (TARGET_CHECK, target)
        detail = (
            f"KL is {quality.kl:.3g} ± {quality.kl_error:.2g} over {quality.tokens:,} tokens "
            f"of {quality.samples} unseen samples, and the limit is {limit:g}."
        )
        return Check(name=name, passed=quality.kl <= limit, detail=detail)

    def _run_gate(self, family: Family, verdict: Verdict) -> Sequence[Reply]:
        self._on_progress(0.65, "Running the bundle as it will be served")
        assert verdict.quality, "the exact checks have measured it"
        outcomes = self._gate.run(family, verdict.quality.kl)
        verdict.checks += [outcome.check for outcome in outcomes]
        verdict.runtimes = [outcome.figures for outcome in outcomes if outcome.figures]
        verdict.repairable = not verdict.passed and outcomes[-1].runs
        return outcomes[0].replies

    def _add_examples(self, verdict: Verdict, replies: Sequence[Reply], own_answers: list[list[int]]) -> None:
        rows = list(zip(self.meter.samples, self.meter.answers, own_answers, strict=False))
        for case, float_answer, reply in zip(self._gate.cases, self.meter.aside_answers, replies, strict=False):
            rows.append((case.sample, float_answer[: self._gate.answer_tokens], reply.tokens))
        for sample, float_answer, answer in rows:
            verdict.pictures.append(sample.pictures)
            verdict.examples.append(
                Example(
                    question=sample.question,
                    pictures=len(sample.pictures),
                    float_answer=answer_text(self._source, float_answer),
                    answer=answer_text(self._source, answer),
                )
            )
