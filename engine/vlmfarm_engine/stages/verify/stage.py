"""The verify stage."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from vlmfarm_core.manifest import Check, Example
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.graphs.compiled import EXACT
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.models.runtimes.paged_conversion import converted_decoder
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.models.runtimes.serving import NotFiniteError, ServingError
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.samples.selection import BUILTIN
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.verify.baseline import Baseline
from vlmfarm_engine.stages.verify.files import check_files, check_processor, check_tokenizers
from vlmfarm_engine.stages.verify.findings import Findings, check_result
from vlmfarm_engine.stages.verify.gate import failed_to_serve
from vlmfarm_engine.stages.verify.paging import PagingProbe, check_paged_nodes
from vlmfarm_engine.stages.verify.quality import Measurement, example_of, words_kept
from vlmfarm_engine.stages.verify.runaways import count_runaways
from vlmfarm_engine.stages.verify.weights import check_magnitudes, check_precision, read_weights

_SHOWN_SAMPLES = 3


def verify(bundle: Path, float_export: Path, baseline: Baseline, context: JobContext) -> Findings:
    """Runs the checks in order of cost, and stops at the first kind that fails.

    Raises only for what is no fault of the bundle: a full disk, too little memory or a broken float model.
    """
    findings = Findings()
    context.progress.advance(0.0, "Checking the saved files")
    for check in _check_structure(bundle, float_export, baseline):
        findings.checks.append(check)
        if not check.passed:
            return findings
    context.progress.advance(0.1, "Asking the float model")
    baseline.float_answers.prepare(baseline.first_samples)
    runner = PagedRunner(open_family(bundle), context.cache)
    try:
        _measure(runner, baseline, findings, context)
        if findings.passed:
            context.progress.advance(0.8, "Running the gate's prompts")
            _run_gate(runner, baseline, findings)
    finally:
        runner.release()
    return findings


def measure_on_tuning_samples(bundle: Path, baseline: Baseline, context: JobContext) -> Measurement | None:
    """On samples of its own, so that a search leaves those of the checks unseen. None if the bundle is broken.

    A model with few bits can still do the user's task and loop on any other, so `smallest` tries the gate too.
    """
    runner = PagedRunner(open_family(bundle), context.cache, converted_decoder)
    try:
        if not baseline.spec.quality.smallest:
            return baseline.tuning_meter.measure(runner)
        samples = [*baseline.tuning_meter.first_round, *(case.sample for case in baseline.gate.cases)]
        baseline.float_answers.prepare(samples)
        runner.serve(samples, list(map(baseline.float_answers.bundle_limit, samples)))  # in one batch
        return replace(baseline.tuning_meter.measure(runner), passes_gate=baseline.gate.run_paged(runner).check.passed)
    except ServingError, NotFiniteError:
        return None
    finally:
        runner.release()


def _check_structure(bundle: Path, float_export: Path, baseline: Baseline) -> Iterator[Check]:
    yield check_files(bundle, float_export)
    weights = read_weights(bundle)
    yield check_precision(weights, baseline.spec.quantization, baseline.spec.quality.smallest)
    yield check_magnitudes(weights, read_weights(float_export))
    yield check_paged_nodes(bundle, baseline.source.configs.attention_layers)
    yield check_processor(bundle, baseline.source, baseline.selection.pictured)
    yield check_tokenizers(bundle, baseline.source)
    yield _check_paged_logits(bundle, baseline)


def _check_paged_logits(bundle: Path, baseline: Baseline) -> Check:
    like = baseline.gate.pictured.prompt
    baseline.float_answers.model.release()
    stateful = GraphModel(family := open_family(bundle), EXACT)
    try:
        probe = PagingProbe.record(stateful, like)
    finally:
        stateful.release()
    return probe.check(family)


def _measure(runner: PagedRunner, baseline: Baseline, findings: Findings, context: JobContext) -> None:
    try:
        findings.runtimes.append(baseline.gate.time_paged(runner))
        if not runner.family.served_by_genai:  # One batch takes as many steps as either half of it would.
            runner.serve(baseline.first_samples, list(map(baseline.float_answers.bundle_limit, baseline.first_samples)))
        measurement = baseline.meter.measure(runner, partial(context.progress.advance, 0.5))
    except (ServingError, NotFiniteError) as error:
        outcome = failed_to_serve("quality", error)
        findings.checks.append(outcome.check)
        findings.repairable = outcome.runs
        return
    findings.quality = measurement.quality
    endings = count_runaways([one.ending for one in measurement.scored])
    findings.checks += [
        baseline.requirements.check(measurement.quality),
        check_result("endings", measurement.runaways, endings),
    ]
    findings.repairable = not findings.passed
    if baseline.spec.quality.publish_samples or baseline.selection.verification_name == BUILTIN:
        others = [one for one in measurement.scored if one.sample != baseline.selection.pictured]
        for one in sorted(others, key=lambda one: words_kept(one.example))[:_SHOWN_SAMPLES]:
            _show(findings, one.example, one.sample)


def _run_gate(runner: PagedRunner, baseline: Baseline, findings: Findings) -> None:
    outcomes = list(baseline.gate.run(runner))
    findings.checks += [outcome.check for outcome in outcomes]
    findings.runtimes[:0] = [outcome.figures for outcome in outcomes if outcome.figures]
    findings.repairable = not findings.passed and outcomes[-1].runs
    for case, reply in zip(baseline.gate.cases, outcomes[0].replies, strict=False):
        if not case.long:
            float_reply = baseline.float_answers.reply(case.sample)
            _show(findings, example_of(baseline.source, case.sample, float_reply, reply), case.sample)


def _show(findings: Findings, example: Example, sample: Sample) -> None:
    insort(findings.examples, (example, sample.pictures), key=lambda shown: words_kept(shown[0]))
