"""`vlmfarm evaluate`: any bundle against its float model, by the measuring code of the verify stage."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import Evaluation, Manifest, Source
from vlmfarm_core.progress import Listener
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families.base.family import Family, open_family
from vlmfarm_engine.models.graphs.files import require_bundle
from vlmfarm_engine.models.matmul import torch_threads
from vlmfarm_engine.models.reference import open_reference
from vlmfarm_engine.models.runtimes.paged_conversion import converted_decoder
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.models.runtimes.serving import NotFiniteError, ServingError
from vlmfarm_engine.pipeline.progress import ProgressTracker
from vlmfarm_engine.samples.builtin.model_card import card_prompts
from vlmfarm_engine.samples.sample import samples_digest
from vlmfarm_engine.samples.selection import BUILTIN, Selection, select_samples
from vlmfarm_engine.stages.context import JobContext
from vlmfarm_engine.stages.fetch.model import ResolvedModel, resolve_model
from vlmfarm_engine.stages.fetch.stage import fetch
from vlmfarm_engine.stages.verify.float_answers import FloatAnswers
from vlmfarm_engine.stages.verify.quality import QualityMeter, words_kept
from vlmfarm_engine.stages.verify.verdicts import Requirements
from vlmfarm_engine.system.cache import Cache
from vlmfarm_engine.system.errors import resource_errors
from vlmfarm_engine.system.hardware import engine_threads


@torch.no_grad()
def evaluate(request: EngineRequest, manifest: Manifest | None, listener: Listener) -> Evaluation:
    """The bundle is `request.out_dir`, which is only read. `quality.dataset` of the spec names the samples."""
    bundle, tracker = request.out_dir, ProgressTracker(listener)
    require_bundle(bundle)
    request.scratch_dir.mkdir(parents=True, exist_ok=True)
    with resource_errors(), torch_threads(engine_threads()), Cache(request.cache_dir, request.cache_limit) as cache:
        tracker.expect({"fetch": 1, "verify": 19})
        tracker.enter("fetch", "Finding the float model and the samples")
        family = open_family(bundle)
        # The float model gets pictures of the size that the bundle gets.
        as_served = request.spec.model_copy(update={"max_pixels": family.prompter.max_pixels})
        model = resolve_model(request.model_copy(update={"spec": as_served}), cache)
        if manifest and not _has_same_files(model, manifest.source):
            tracker.notice(f"The files of {request.spec.model} are not those that the bundle was made from.")
        selection = _unseen_samples(request, cache, card_prompts(model.configs()), manifest)
        for notice in selection.notices:
            tracker.notice(notice)
        if not model.adapter:  # An adapter may change the vocabulary.
            _require_same_model(family, open_family(model.configs()), request.spec.model)
        source = fetch(model, JobContext(cache, request.scratch_dir, tracker))
        _require_same_model(family, source, request.spec.model)
        reference = open_reference(source, model.is_export, model.digest, cache, request.scratch_dir)
        requirements = Requirements(request.spec.quality)
        meter = QualityMeter(
            FloatAnswers(reference, source),
            selection.verification,
            selection.verification_name,
            requirements,
            tracker.notice,
        )
        runner = PagedRunner(family, cache, converted_decoder)
        tracker.enter("verify", "Scoring the bundle as served")
        try:
            measured = meter.measure(runner, lambda message: tracker.advance(0, message))
        except ServingError as error:
            raise VlmfarmError(ErrorCode.INVALID_BUNDLE, f"OpenVINO cannot run {bundle}: {error}") from error
        except NotFiniteError:
            raise VlmfarmError(
                ErrorCode.VERIFICATION_FAILED, f"{bundle} is broken: its logits are not finite."
            ) from None
        finally:
            runner.release()
    examples = sorted((one.example for one in measured.scored), key=words_kept)
    for fault in measured.runaways:
        tracker.notice(f"{fault.capitalize()}.")
    return Evaluation(model=request.spec.model, quality=measured.quality, examples=examples, notices=tracker.notices)


def _unseen_samples(
    request: EngineRequest, cache: Cache, prompts: Sequence[str], manifest: Manifest | None
) -> Selection:
    """From the start of the set, unless it is the set that calibrated this bundle: those rows would flatter it."""
    spec = request.spec
    if spec.quality.dataset and manifest and manifest.calibration and manifest.calibration.dataset != BUILTIN:
        recipe = Quantization(dataset=spec.quality.dataset, num_samples=manifest.recipe.num_samples)
        as_in_job = spec.model_copy(
            update={"quantization": recipe, "quality": spec.quality.model_copy(update={"dataset": None})}
        )
        # Release 0.1.0 took the first rows of every set, and held nothing back from a small one.
        for in_file_order in (False, True):
            selection = select_samples(request.model_copy(update={"spec": as_in_job}), cache, prompts, in_file_order)
            if selection.digest == manifest.calibration.digest:
                notice = "This set calibrated the bundle, so the rows that did so are not scored."
                return replace(selection, notices=[*selection.notices, notice])
        if samples_digest(selection.calibration + selection.verification) == manifest.calibration.digest:
            notice = "These samples calibrated the bundle, so they flatter it. Give others if you have them."
            return replace(selection, notices=[*selection.notices, notice])
    return select_samples(request, cache, prompts)


def _has_same_files(model: ResolvedModel, source: Source) -> bool:
    if model.adapter and source.adapter and source.base:
        return (model.adapter.pinned.revision, model.adapter.base.revision) == (
            source.adapter.revision,
            source.base.revision,
        )
    return not (model.adapter or source.adapter) and model.revision == source.revision


def _require_same_model(bundle: Family, source: Family, name: str) -> None:
    def shape(family: Family) -> str:
        text = family.configs.text
        return f"{family.name} of {text.num_hidden_layers} layers, {text.hidden_size} wide, {text.vocab_size} tokens"

    if shape(bundle) != shape(source):
        message = f"The bundle was not made from {name}: it is a {shape(bundle)}, and that model a {shape(source)}."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
