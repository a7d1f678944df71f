"""The engine's entry point. It loads no model library until it knows that there is work to do."""

from pathlib import Path

from vlmfarm_core.manifest import Manifest, Names
from vlmfarm_core.progress import Listener, Resolved
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.cache import Cache, content_key
from vlmfarm_engine.exporter import Exporter
from vlmfarm_engine.failures import machine_failures_named
from vlmfarm_engine.families import supported_config
from vlmfarm_engine.fetch import resolve_model
from vlmfarm_engine.fingerprint import fingerprint
from vlmfarm_engine.forecast import Sizes, forecast
from vlmfarm_engine.hardware import engine_threads, multiplies_in_bf16
from vlmfarm_engine.output import check_out_dir, deliver_bundle
from vlmfarm_engine.process import keep_freed_memory, quick_imports
from vlmfarm_engine.samples import select_samples
from vlmfarm_engine.samples.builtin.model_card import card_prompts
from vlmfarm_engine.tracker import Tracker
from vlmfarm_engine.version import engine_version


def run(request: EngineRequest, listener: Listener) -> Manifest:
    """Writes `request.out_dir` if every check passes, and raises `VlmfarmError` if not."""
    tracker = Tracker(listener)
    check_out_dir(request.out_dir)
    with machine_failures_named(), Cache(request.cache_dir, request.cache_limit) as cache:
        tracker.enter("fetch", "Finding the model and the samples")
        model = resolve_model(request, cache)
        sizes = Sizes.of(supported_config(model.configs()), model.weights_size)
        expected = forecast(sizes, request.spec.quantization, multiplies_in_bf16())
        tracker.expect(expected.seconds)
        selection = select_samples(request, cache, card_prompts(model.configs()))
        for notice in selection.notices:
            tracker.notice(notice)
        key = fingerprint(request.spec, model, selection)
        listener(Resolved(fingerprint=key))

        def build(bundle: Path) -> None:
            keep_freed_memory()
            model_key = content_key(engine_version(), model.digest)
            with Exporter(in_child=engine_threads() > 1 and not cache.find("exports", model_key)) as exporter:
                with quick_imports():
                    from vlmfarm_engine.job import Job

                Job(request, model, model_key, selection, cache, tracker).build(bundle, exporter, expected)

        bundle = cache.entry("bundles", key, build)
        tracker.enter("publish", "Writing the bundle")
        return deliver_bundle(bundle, request.out_dir, Names.of(request.spec.model_dump()))
