"""One job, stage by stage: a plan goes in, and a verified bundle with its manifest comes out."""

from functools import lru_cache, partial
from pathlib import Path

import torch

from vlmfarm_core.manifest import Manifest, Repair
from vlmfarm_engine.models.float_model.conformity import require_conformity
from vlmfarm_engine.models.reference import draft_answers_in, open_reference
from vlmfarm_engine.pipeline.manifest import build_manifest
from vlmfarm_engine.pipeline.plan import JobPlan
from vlmfarm_engine.pipeline.preflight import check_before_fetching
from vlmfarm_engine.pipeline.progress import ProgressTracker
from vlmfarm_engine.pipeline.repair import first_round, repair_round, report_repair
from vlmfarm_engine.stages.calibrate.choice import choose_samples
from vlmfarm_engine.stages.calibrate.stage import calibrate
from vlmfarm_engine.stages.compress.stage import choose_compressor, compress
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.export.stage import ExportRunner, export, with_static_vision
from vlmfarm_engine.stages.fetch.stage import fetch
from vlmfarm_engine.stages.paged_attention import convert_to_paged_attention
from vlmfarm_engine.stages.publish.stage import publish
from vlmfarm_engine.stages.verify.baseline import Baseline
from vlmfarm_engine.stages.verify.head_start import embedding_meanwhile
from vlmfarm_engine.stages.verify.stage import measure_on_tuning_samples, verify


@torch.no_grad()
def build_bundle(
    bundle: Path, plan: JobPlan, export_runner: ExportRunner, tracker: ProgressTracker, context: JobContext
) -> Manifest:
    model, recipe, costs = plan.model, plan.recipe, plan.costs
    check_before_fetching(plan, tracker)
    family = fetch(model, context)
    if family.is_general and not model.is_export:
        require_conformity(family, plan.selection.pictured)
    chosen = choose_samples(family, plan.selection, recipe, tracker.notice)

    tracker.enter("export", "Exporting to OpenVINO")
    reference = open_reference(family, model.is_export, model.digest, context.cache, context.scratch)
    baseline = Baseline(reference, family, plan.spec, plan.selection, costs.check_budget, context)
    checked = [] if export_runner.traces_here else [plan.selection.pictured, *baseline.first_round]
    with embedding_meanwhile(reference, checked) as head_start:
        exported = export(family.folder, recipe, export_runner, context.cache)
        head_start.shutdown(wait=False, cancel_futures=True)
        if recipe.vision_activations:
            exported = with_static_vision(exported, chosen.samples, recipe, context.cache)
        tracker.enter("calibrate", f"Calibrating on {len(chosen.samples)} samples")
        calibration = calibrate(reference, family, exported, chosen, recipe, costs.pictures_share, context)
    if exported.drafting_dir:
        draft_answers_in(exported.drafting_dir, exported.drafting_dir == exported.float_dir, reference, family)

    tracker.enter("compress", "Compressing the language model")
    compressor = choose_compressor(recipe, plan.spec.quality.smallest, family, calibration, plan.progress_url, context)
    # The bundle holds the last round's weights, so asking for that share again does nothing.
    compress_to = lru_cache(maxsize=1)(partial(compress, compressor, exported, bundle))
    measure = partial(measure_on_tuning_samples, bundle, baseline, context)
    this_round, repairs = first_round(baseline, compressor, compress_to, measure, tracker), list[Repair]()
    while True:
        layers = compress_to(this_round.error_share)
        repairs += report_repair(this_round, layers, tracker)
        tracker.enter("page", "Converting to PagedAttention")
        convert_to_paged_attention(bundle)
        tracker.enter("verify", "Verifying the bundle")
        findings = verify(bundle, exported.float_dir, baseline, context)
        if findings.passed:
            break
        this_round = repair_round(this_round, layers, findings, baseline.requirements, compressor)
        tracker.count_checks_as_compression()
        tracker.enter("compress", f"Repairing. {findings.cause}")

    tracker.enter("publish", "Writing the report and the manifest")
    manifest = build_manifest(plan, family, calibration, layers, repairs, findings, tracker)
    return publish(bundle, manifest, [pictures for _, pictures in findings.examples], tracker.timings)
