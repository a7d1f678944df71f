"""Gathers the stages' results into the manifest."""

from vlmfarm_core.manifest import Calibration, Layer, Manifest, Repair, Source
from vlmfarm_engine.models.families.base.family import Family
from vlmfarm_engine.pipeline.plan import JobPlan
from vlmfarm_engine.pipeline.progress import ProgressTracker
from vlmfarm_engine.stages.calibrate.stage import CalibrationData
from vlmfarm_engine.stages.verify.findings import Findings
from vlmfarm_engine.system.hardware import cpu_name
from vlmfarm_engine.system.versions import engine_version, library_versions


def build_manifest(
    plan: JobPlan,
    family: Family,
    calibration: CalibrationData,
    layers: list[Layer],
    repairs: list[Repair],
    findings: Findings,
    tracker: ProgressTracker,
) -> Manifest:
    """All of it but `files`, which the publish stage lists."""
    assert findings.quality, "checks that passed have measured it"
    model = plan.model
    calibrated = Calibration(
        dataset=plan.selection.name,
        digest=plan.selection.digest,
        samples=len(calibration.chosen.own),
        added_samples=len(calibration.chosen.anchors),
        tokens=calibration.tokens,
    )
    return Manifest(
        source=Source(
            model=plan.spec.model,
            revision=model.revision,
            family=family.name,
            weights_size=model.weights_size,
            adapter=model.adapter.pinned if model.adapter else None,
            base=model.adapter.base if model.adapter else None,
        ),
        recipe=plan.recipe,
        max_pixels=family.prompter.max_pixels,
        calibration=calibrated if calibrated.samples else None,
        quality=findings.quality,
        layers=layers,
        checks=findings.checks,
        repairs=repairs,
        runtimes=findings.runtimes,
        examples=[example for example, _ in findings.examples],
        notices=tracker.notices,
        timings=tracker.timings(),
        expected_timings={stage: round(seconds, 3) for stage, seconds in plan.costs.seconds().items()},
        versions={"engine": engine_version()[:16], **library_versions()},
        cpu=cpu_name(),
        files=[],
    )
