"""The engine's entry point. It loads no model library until it knows that there is work to do."""

from pathlib import Path

from vlmfarm_core.manifest import Manifest, Names
from vlmfarm_core.progress import Listener, Resolved
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.models.families import check_supported, read_model_config
from vlmfarm_engine.pipeline.fingerprint import fingerprint
from vlmfarm_engine.pipeline.plan import plan_job
from vlmfarm_engine.pipeline.progress import ProgressTracker
from vlmfarm_engine.samples.builtin.model_card import card_prompts
from vlmfarm_engine.samples.selection import select_samples
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.export.stage import ExportRunner
from vlmfarm_engine.stages.fetch.model import resolve_model
from vlmfarm_engine.stages.publish.delivery import check_out_dir, deliver_bundle
from vlmfarm_engine.system.cache import Cache
from vlmfarm_engine.system.errors import resource_errors
from vlmfarm_engine.system.own_process import quick_imports


def run(request: EngineRequest, listener: Listener) -> Manifest:
    """Writes `request.out_dir` if every check passes, and raises `VlmfarmError` if not."""
    tracker = ProgressTracker(listener)
    check_out_dir(request.out_dir)
    with resource_errors(), Cache(request.cache_dir, request.cache_limit, request.job_id) as cache:
        tracker.enter("fetch", "Finding the model and the samples")
        model = resolve_model(request, cache)
        check_supported(read_model_config(model.configs()))
        selection = select_samples(request, cache, card_prompts(model.configs()))
        for notice in selection.notices:
            tracker.notice(notice)
        key = fingerprint(request.spec, model, selection)
        listener(Resolved(fingerprint=key))

        def build(bundle: Path) -> None:
            plan = plan_job(request, model, selection, tracker)
            tracker.expect(plan.costs.seconds(request.time_factors))
            request.scratch_dir.mkdir(parents=True, exist_ok=True)
            with ExportRunner(model, cache) as export_runner:
                with quick_imports():
                    from vlmfarm_engine.models.matmul import torch_threads
                    from vlmfarm_engine.pipeline.job import build_bundle

                with torch_threads(plan.costs.cpu.cores):
                    build_bundle(bundle, plan, export_runner, tracker, JobContext(cache, request.scratch_dir, tracker))

        bundle = cache.entry("bundles", key, build)
        tracker.enter("publish", "Writing the bundle")
        return deliver_bundle(bundle, request.out_dir, Names.of(request.spec.model_dump()))
