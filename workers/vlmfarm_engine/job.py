"""One job, stage by stage: a resolved model goes in, and a verified bundle with its manifest comes out."""

import shutil
from functools import partial
from pathlib import Path

import torch

from vlmfarm_core.manifest import Calibration, Source
from vlmfarm_core.request import EngineRequest
from vlmfarm_engine.cache import Cache, content_key
from vlmfarm_engine.calibrate.choice import CalibrationSet, choose_samples
from vlmfarm_engine.calibrate.effort import effort_of
from vlmfarm_engine.calibrate.prompts import calibration_prompt, embedding_in_background
from vlmfarm_engine.calibrate.sequences import scarcity_notice, write_sequences
from vlmfarm_engine.compress.layers import LayerSolver
from vlmfarm_engine.compress.methods import Method, Nncf, Solver, nncf_stand_in
from vlmfarm_engine.compress.plan import check_group_size
from vlmfarm_engine.exporter import Exporter
from vlmfarm_engine.families import open_family
from vlmfarm_engine.families.base import Family
from vlmfarm_engine.fetch import ResolvedModel
from vlmfarm_engine.forecast import Forecast
from vlmfarm_engine.hardware import engine_threads, multiplies_in_bf16
from vlmfarm_engine.products import bf16_products
from vlmfarm_engine.prompt import Model
from vlmfarm_engine.record import write_record
from vlmfarm_engine.reference.model import FloatModel, open_reference
from vlmfarm_engine.repair import Rounds
from vlmfarm_engine.runtime.graphs import LANGUAGE_GRAPH, model_graphs, require_written
from vlmfarm_engine.samples import Selection
from vlmfarm_engine.samples.selection import samples_digest
from vlmfarm_engine.tracker import Tracker
from vlmfarm_engine.verify import Verifier
from vlmfarm_storage.objects import open_store


class Job:
    """`model_key` names the model's content and the engine's version, for the cache."""

    def __init__(
        self,
        request: EngineRequest,
        model: ResolvedModel,
        model_key: str,
        selection: Selection,
        cache: Cache,
        tracker: Tracker,
    ) -> None:
        self._request, self._model, self._model_key = request, model, model_key
        self._selection, self._cache, self._tracker = selection, cache, tracker
        self._spec = request.spec
        self._recipe = self._spec.quantization
        if model.is_export and self._recipe.method != "nncf":
            self._recipe = nncf_stand_in(self._recipe)
            tracker.notice("Our solver needs PyTorch weights, so NNCF's AWQ and scale estimation compress this export.")
        if self._spec.trust_remote_code:
            tracker.notice("trust_remote_code has no effect: this family loads without the checkpoint's code.")
        self._effort = effort_of(self._recipe)

    @torch.no_grad()
    def build(self, bundle: Path, exporter: Exporter, expected: Forecast) -> None:
        torch.set_num_threads(engine_threads())
        self._request.scratch_dir.mkdir(parents=True, exist_ok=True)
        tracker = self._tracker

        self._check_before_fetching(open_family(self._model.configs()))
        family = open_family(self._model.checkpoint(lambda share: tracker.advance(share, "Fetching the weights")))

        chosen = self._choose_samples(family)

        tracker.enter("export", "Exporting to OpenVINO")
        reference = open_reference(
            family, self._model.is_export, self._cache, self._model_key, self._request.scratch_dir
        )
        if not exporter.in_child:  # The tracer patches PyTorch for the whole process, so it must run alone.
            self._export(family.folder, exporter)
        with embedding_in_background(reference, [] if self._model.is_export else chosen.samples) as embeddings:
            float_export, parts = self._export(family.folder, exporter)
            tracker.enter("calibrate", f"Calibrating on {len(chosen.samples)} samples")
            for done, embedding in enumerate(embeddings, 1):
                embedding.result()
                share = expected.pictures_share * done / len(embeddings)
                tracker.advance(share, f"Read sample {done} of {len(embeddings)}")
        method, tokens = self._calibrate(reference, family, chosen, expected.pictures_share)

        tracker.enter("compress", "Compressing the language model")
        language_files = shutil.ignore_patterns("openvino_*_model.xml", "openvino_*_model.bin")
        shutil.copytree(float_export, bundle, ignore=language_files, dirs_exist_ok=True)
        shutil.copytree(parts, bundle, dirs_exist_ok=True)
        verifier = Verifier(reference, family, float_export, self._spec, self._selection, self._cache, tracker)
        rounds = Rounds(partial(method.write, float_export / LANGUAGE_GRAPH, bundle / LANGUAGE_GRAPH), bundle, tracker)
        if method.can_raise_precision and self._selection.tuning and (target := self._spec.quality.max_kl):
            rounds.meet_target(verifier, target)
        findings = rounds.verify_and_repair(verifier, method.can_raise_precision)

        tracker.enter("publish", "Writing the report and the manifest")
        source = Source(
            model=self._spec.model,
            revision=self._model.revision,
            family=family.name,
            weights_size=self._model.weights_size,
        )
        calibration = Calibration(
            dataset=self._selection.name,
            digest=self._selection.digest,
            samples=len(chosen.own),
            added_samples=len(chosen.anchors),
            tokens=tokens,
        )
        calibrated = calibration if chosen.own else None
        write_record(bundle, source, self._recipe, family.max_pixels, calibrated, rounds, findings, tracker)

    def _check_before_fetching(self, family: Family) -> None:
        check_group_size(family.text_config, self._recipe)
        if self._spec.max_pixels is not None:
            family.served_processor()  # It refuses a limit that it cannot take.
        elif family.default_picture_tokens:
            limit = f"{family.max_pixels:,} pixels"
            self._tracker.notice(f"The bundle scales a picture down to at most {limit}. max_pixels changes that.")

    def _choose_samples(self, family: Family) -> CalibrationSet:
        if not self._recipe.needs_data:
            return CalibrationSet()
        anchors = [] if self._recipe.method == "nncf" else self._selection.anchors
        return choose_samples(family, self._selection.calibration, anchors, self._effort, self._tracker.notice)

    def _export(self, checkpoint: Path, exporter: Exporter) -> tuple[Path, Path]:
        """Gives the float export, and the compressed graphs other than the language model's."""

        def export(folder: Path) -> None:
            exporter.export(checkpoint, folder)
            for graph in model_graphs(folder):
                require_written(graph)

        float_export = self._cache.entry("exports", self._model_key, export)
        precision = self._recipe.weight_format if self._recipe.weight_format in ("fp32", "fp16") else "int8"
        build_parts = partial(exporter.compress_parts, float_export, weight_format=precision)
        parts = self._cache.entry("parts", content_key(self._model_key, precision), build_parts)
        exporter.close()
        return float_export, parts

    def _calibrate(self, reference: Model, family: Family, chosen: CalibrationSet, done: float) -> tuple[Method, int]:
        """Gives the method, ready to run, and the number of tokens that it will see. `done` is the stage's share."""
        tracker = self._tracker
        if self._recipe.method == "nncf" or not isinstance(reference, FloatModel):
            prompts = [calibration_prompt(reference, sample) for sample in chosen.samples]
            return Nncf(self._recipe, prompts), sum(map(len, prompts))

        in_bf16, scratch = multiplies_in_bf16(), self._request.scratch_dir

        def answering(share: float) -> None:
            tracker.advance(done + (1 - done) * share, "The float model is answering the samples")

        answering(0)
        with bf16_products(in_bf16):
            sequences = write_sequences(reference, chosen, self._effort, family.context_length, answering)
        if notice := scarcity_notice(sequences, len(self._selection.calibration)):
            tracker.notice(notice)
        key = content_key(
            self._model_key, samples_digest(chosen.own), samples_digest(chosen.anchors), sequences.answers
        )
        shared = open_store(self._request.progress_url) if self._request.progress_url else None
        layers = LayerSolver(sequences, self._cache, key, scratch, shared, in_bf16, self._effort.beams)
        return Solver(self._recipe, sequences, layers, scratch, tracker.advance), sequences.tokens
