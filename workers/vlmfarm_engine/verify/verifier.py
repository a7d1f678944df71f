"""Run the checks in order of cost, and stop at the first kind that fails."""

from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import torch

from vlmfarm_core.manifest import Check
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.cache import Cache
from vlmfarm_engine.calibrate.effort import effort_of
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.page import converted_decoder
from vlmfarm_engine.prompt import Model
from vlmfarm_engine.runtime.graph_model import GraphModel
from vlmfarm_engine.runtime.graphs import EXACT
from vlmfarm_engine.runtime.paged_runner import PagedRunner
from vlmfarm_engine.runtime.serving import NotFiniteError, ServingError
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.samples import Selection
from vlmfarm_engine.tracker import Tracker
from vlmfarm_engine.verify.budget import Budget
from vlmfarm_engine.verify.files import check_files, check_processor, check_tokenizers
from vlmfarm_engine.verify.findings import Findings, conclude
from vlmfarm_engine.verify.float_answers import FloatAnswers
from vlmfarm_engine.verify.gate import Gate, failed_to_serve
from vlmfarm_engine.verify.paging import PagingProbe, check_paged_nodes
from vlmfarm_engine.verify.quality import ROUND_SAMPLES, QualityMeter, example_of
from vlmfarm_engine.verify.runaways import count_runaways
from vlmfarm_engine.verify.scale import Demands
from vlmfarm_engine.verify.weights import check_magnitudes, check_precision, read_weights

_SHOWN_SAMPLES = 3


class Verifier:
    """Keeps the float model's side of every check, so that `run` costs less after a repair.

    `spec` is the request as it was made, which says how much loss the user asked for.
    """

    def __init__(
        self,
        reference: Model,
        source: Family,
        float_export: Path,
        spec: CompressionSpec,
        selection: Selection,
        cache: Cache,
        tracker: Tracker,
    ) -> None:
        self._float, self._source, self._float_export = FloatAnswers(reference, source), source, float_export
        self._spec, self._selection, self._cache, self._tracker = spec, selection, cache, tracker
        self.demands = Demands.of(spec)
        self._meter = self._meter_of(selection.verification)
        self._first_round = self._meter.first_round

    def run(self, bundle: Path) -> Findings:
        """Raises only for what is no fault of the bundle: a full disk, too little memory or a broken float model."""
        findings = Findings()
        self._tracker.advance(0.0, "Checking the saved files")
        for check in self._structure(bundle):
            findings.checks.append(check)
            if not check.passed:
                return findings
        self._tracker.advance(0.1, "Asking the float model")
        self._float.prepare([*self._first_round, *(case.sample for case in self._gate.cases)])
        runner = PagedRunner(open_family(bundle), self._cache)
        try:
            self._measure(runner, findings)
            if findings.passed:
                self._run_gate(runner, findings)
        finally:
            runner.release()
        return findings

    def tuning_kl(self, bundle: Path) -> float:
        """On samples of its own, so that a search for the target leaves those of the checks unseen."""
        runner = PagedRunner(open_family(bundle), self._cache, converted_decoder)
        try:
            return self._tuning_meter.measure(runner).quality.kl
        except (ServingError, NotFiniteError):
            return 0.0  # This ends the search, and the checks then name the fault.
        finally:
            runner.release()

    def _meter_of(self, samples: list[Sample]) -> QualityMeter:
        round_samples = ROUND_SAMPLES // 2 if self._budget.frugal else ROUND_SAMPLES
        dataset, notice = self._selection.verification_name, self._tracker.notice
        grading_tokens = effort_of(self._spec.quantization).grading_tokens
        return QualityMeter(self._float, samples, dataset, self.demands, notice, round_samples, grading_tokens)

    @cached_property
    def _tuning_meter(self) -> QualityMeter:
        return self._meter_of(self._selection.tuning)

    @cached_property
    def _budget(self) -> Budget:
        return Budget.of(read_weights(self._float_export), torch.get_num_threads())

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self._float, self._budget, self._selection.pictured)

    def _structure(self, bundle: Path) -> Iterator[Check]:
        yield check_files(bundle, self._float_export)
        weights = read_weights(bundle)
        yield check_precision(weights, self._spec.quantization)
        yield check_magnitudes(weights, read_weights(self._float_export))
        yield check_paged_nodes(bundle, self._source.text_config.num_hidden_layers)
        yield check_processor(bundle, self._source, self._selection.pictured)
        yield check_tokenizers(bundle, self._source)
        yield self._check_paged_logits(bundle)

    def _check_paged_logits(self, bundle: Path) -> Check:
        like = self._gate.pictured.prompt
        self._float.model.release()
        stateful = GraphModel(open_family(bundle), EXACT)
        try:
            probe = PagingProbe.record(stateful, like)
        finally:
            stateful.release()
        return probe.check(bundle)

    def _measure(self, runner: PagedRunner, findings: Findings) -> None:
        try:
            findings.runtimes.append(self._gate.time_paged(runner))
            measurement = self._meter.measure(runner, partial(self._tracker.advance, 0.5))
        except (ServingError, NotFiniteError) as error:
            outcome = failed_to_serve("quality", error)
            findings.checks.append(outcome.check)
            findings.repairable = outcome.runs
            return
        findings.quality = measurement.quality
        endings = count_runaways([one.ending for one in measurement.scored])
        findings.checks += [self.demands.check(measurement.quality), conclude("endings", measurement.runaways, endings)]
        findings.repairable = not findings.passed
        if self._spec.quality.publish_samples or self._selection.verification_name == "builtin":
            for one in [one for one in measurement.scored if one.sample != self._selection.pictured][:_SHOWN_SAMPLES]:
                findings.examples.append(one.example)
                findings.pictures.append(one.sample.pictures)

    def _run_gate(self, runner: PagedRunner, findings: Findings) -> None:
        self._tracker.advance(0.8, "Running the gate's prompts")
        outcomes = list(self._gate.run(runner))
        findings.checks += [outcome.check for outcome in outcomes]
        findings.runtimes[:0] = [outcome.figures for outcome in outcomes if outcome.figures]
        findings.repairable = not findings.passed and outcomes[-1].runs
        for case, reply in zip(self._gate.cases, outcomes[0].replies, strict=False):
            if not case.long:
                findings.examples.append(example_of(self._source, case.sample, self._float.reply(case.sample), reply))
                findings.pictures.append(case.sample.pictures)
