"""Faults that users of other tools have met. Each job ends repaired, or failed with the cause named."""

import dataclasses
import functools
import os
import re
import shutil
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

from tests.support.bundles import change_paged_positions, favour_token, multiply_scales, spell_out_attention
from tests.support.checkpoints import checkpoint
from tests.support.jobs import reuse_traced_graphs
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.request import EngineRequest
from vlmfarm_core.spec import CompressionSpec
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.graphs.weights import graph_weights
from vlmfarm_engine.pipeline import job
from vlmfarm_engine.pipeline.run import run as run_engine
from vlmfarm_engine.stages.compress import solver_compressor
from vlmfarm_engine.stages.export import float_export as exporting
from vlmfarm_engine.stages.verify import gate

FRAGILE_LAYER = "layers.1.mlp.down_proj"


@dataclasses.dataclass
class Jobs:
    folder: Path
    patch: pytest.MonkeyPatch

    def run(self, family="llava"):
        reuse_traced_graphs(self.patch, family)
        spec = CompressionSpec(model=str(checkpoint(family)), quantization={"num_samples": 2, "method": "fast"})
        places = {name: self.folder / name for name in ("out_dir", "scratch_dir", "cache_dir")}
        return run_engine(EngineRequest(spec=spec, cache_limit=10**9, **places), lambda event: None)

    def refusal(self, code=ErrorCode.VERIFICATION_FAILED, **options):
        with pytest.raises(VlmfarmError) as caught:
            self.run(**options)
        assert caught.value.code == code, caught.value
        assert not (self.folder / "out_dir").exists()
        assert not list(self.folder.glob("scratch_dir/*"))
        return caught.value.message

    def after(self, module, name, fault):
        """Call `fault` on the last argument of each call of a function, once that call is over."""
        real = getattr(module, name)

        @functools.wraps(real)
        def planted(*arguments):
            real(*arguments)
            fault(arguments[-1])

        self.patch.setattr(module, name, planted)


def is_fragile(graph):
    return any(w.name == FRAGILE_LAYER and w.bits == 4 for w in graph_weights(core.read_model(graph)))


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The export then stays in this process, where faults can reach it.
    return Jobs(tmp_path, monkeypatch)


def assert_repaired(manifest, symptom):
    assert re.search(symptom, manifest.repairs[0].cause)
    assert FRAGILE_LAYER in manifest.repairs[-1].layers
    assert all(check.passed for check in manifest.checks)


@pytest.mark.parametrize("curable", [True, False])
def test_an_empty_answer_in_genai_only_is_repaired_or_refused(jobs, monkeypatch, tmp_path, curable):
    def serve(family, *arguments, real=gate.serve_genai, **options):
        if not curable or is_fragile(family.folder / LANGUAGE_GRAPH):
            family = open_family(shutil.copytree(family.folder, tmp_path / "as GenAI sees it", dirs_exist_ok=True))
            (family.folder / "generation_config.json").write_text('{"eos_token_id": 100}')
            favour_token(family.folder / LANGUAGE_GRAPH, 100)
        return real(family, *arguments, **options)

    monkeypatch.setattr(gate, "serve_genai", serve)
    if curable:
        assert_repaired(jobs.run(), "the answer is empty")
    else:
        assert re.search("gate: GenAI.*the answer is empty.*every layer in int8", jobs.refusal())


def test_scales_100_times_too_large_are_refused_by_the_layers_name(jobs):
    jobs.after(solver_compressor, "save_graph", lambda graph: multiply_scales(graph, FRAGILE_LAYER, 100))
    assert jobs.refusal().startswith(f"Check 'weights' failed: {FRAGILE_LAYER} in {LANGUAGE_GRAPH} has weights")


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_a_loop_on_long_prompts_only_is_repaired(jobs, family):
    jobs.after(solver_compressor, "save_graph", lambda graph: is_fragile(graph) and favour_token(graph, 100, after=900))

    manifest = jobs.run(family)

    # Where the float model loops too, in its own words, the fault is that these are not its words.
    assert_repaired(manifest, "the answer (repeats itself|is far from what the float model would say)")
    assert manifest.repairs[0].cause.count("on a prompt of") == manifest.repairs[0].cause.count("on a prompt of 9") == 2


def test_a_tokenizer_that_does_not_convert_is_refused(jobs, monkeypatch):
    def convert(*arguments, **options):
        raise NotImplementedError("this normalizer is not supported")

    monkeypatch.setattr(exporting, "convert_tokenizer", convert)
    assert "openvino_tokenizer.xml" in jobs.refusal(ErrorCode.EXPORT_FAILED)


@pytest.mark.parametrize("name", ["openvino_detokenizer.xml", "preprocessor_config.json"])
def test_a_file_that_the_export_silently_left_out_is_refused(jobs, name):
    jobs.after(exporting, "export_float", lambda folder: (folder / name).unlink())
    assert f"{name} is missing" in jobs.refusal()


@pytest.mark.parametrize(("layers", "named"), [(2, "no ScaledDotProductAttention node"), (1, "PagedAttention")])
def test_attention_without_sdpa_is_refused(jobs, layers, named):
    jobs.after(exporting, "export_float", lambda folder: spell_out_attention(folder / LANGUAGE_GRAPH, layers))
    assert named in jobs.refusal()


def first_axis_only(positions):
    return ops.broadcast(ops.gather(positions, [0], 0), ops.shape_of(positions))


def counted_afresh(positions):
    count = ops.squeeze(ops.shape_of(positions), [0])
    return ops.range(np.int64(0), count, np.int64(1), "i64")


@pytest.mark.parametrize(("family", "fault"), [("llava", counted_afresh), ("qwen2_vl", first_axis_only)])
def test_a_paged_graph_with_wrong_positions_is_refused(jobs, family, fault):
    jobs.after(job, "convert_to_paged_attention", lambda bundle: change_paged_positions(bundle, fault))
    assert "its positions or cache are wrong" in jobs.refusal(family=family)


def test_a_weights_file_cut_short_is_a_disk_error_and_leaves_nothing_behind(jobs, monkeypatch, tmp_path):
    def save(model, path, real=ov.save_model, **options):
        real(model, path, **options)
        if Path(path).name == LANGUAGE_GRAPH:
            os.truncate(path.with_suffix(".bin"), 4096)

    monkeypatch.setattr(ov, "save_model", save)

    assert "openvino_language_model.bin is cut short" in jobs.refusal(ErrorCode.DISK_FULL)
    assert not [path for path in tmp_path.rglob("openvino_language_model.bin") if path.stat().st_size == 4096]
