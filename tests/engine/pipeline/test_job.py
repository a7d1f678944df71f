import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nncf
import pytest

from tests.support.checkpoints import build, checkpoint, float_export
from tests.support.inputs import engine_request, flip_bit, refusal
from tests.support.jobs import run_job, weights_of
from vlmfarm_core.errors import ErrorCode
from vlmfarm_core.files import file_sha256
from vlmfarm_core.manifest import Manifest
from vlmfarm_engine.models.families.llava.family import LlavaTorchModel
from vlmfarm_engine.models.float_model import model as float_model
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.graphs.weights import graph_weights
from vlmfarm_engine.pipeline.run import run as run_engine
from vlmfarm_engine.stages.calibrate import sequences
from vlmfarm_engine.stages.export.stage import ExportRunner
from vlmfarm_engine.stages.verify.quality import words_kept


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def first(folder):
    events = []
    return *run_job(folder, checkpoint("llava"), listener=events.append, group_size=32), events


def forbid(monkeypatch, *places):
    for owner, name in places:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} ran again"))


def test_the_manifest_lists_every_file_and_stage(first):
    bundle, manifest, events = first
    files = {path.relative_to(bundle).as_posix(): path.read_bytes() for path in bundle.rglob("*") if path.is_file()}
    del files["manifest.json"]
    assert {file.path: file.sha256 for file in manifest.files} == {
        path: hashlib.sha256(content).hexdigest() for path, content in files.items()
    }
    progress = [event for event in events if event.kind == "progress"]
    stages = ["fetch", "export", "calibrate", "compress", "page", "verify", "publish"]
    assert list(dict.fromkeys(event.stage for event in progress)) == list(manifest.timings) == stages
    assert list(manifest.expected_timings) == stages
    assert [event.progress for event in progress] == sorted(event.progress for event in progress)


def test_the_report_has_the_bundles_size_and_the_answers_that_differ_most_come_first(first):
    bundle, manifest, _ = first
    assert f"<b>{manifest.size / 1e6:.1f} MB</b>" in (bundle / "report.html").read_text()
    kept = list(map(words_kept, manifest.examples))
    assert kept == sorted(kept) != []


def form(weight):
    def describe(node):
        own = (node.get_type_name(), node.get_element_type().get_type_name(), list(node.get_output_shape(0)))
        inputs = node.input_values()[:1] if node.get_type_name() == "Reshape" else node.input_values()
        return own, [describe(source.get_node()) for source in inputs]

    return describe(weight.consumer.input_value(weight.port).get_node())


@pytest.mark.parametrize("mode", ["int4_asym", "int4_sym"])
def test_the_graph_has_the_form_that_nncf_writes(folder, first, mode):
    bundle = first[0] if mode == "int4_asym" else run_job(folder, checkpoint("llava"), sym=True, group_size=32)[0]
    graph = core.read_model(float_export("llava") / LANGUAGE_GRAPH)
    theirs = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode(mode), group_size=32)
    ours = core.read_model(bundle / LANGUAGE_GRAPH)
    assert {w.name: form(w) for w in graph_weights(ours)} == {w.name: form(w) for w in graph_weights(theirs)}


def test_a_second_recipe_repeats_no_export_embedding_or_answer(folder, first, monkeypatch):
    forbid(
        monkeypatch,
        (ExportRunner, "call"),
        (LlavaTorchModel, "image_features"),
        (float_model, "greedy_answers"),
        (sequences, "generate"),
    )
    _, manifest = run_job(folder, checkpoint("llava"), group_size=-1)
    assert {(layer.precision, layer.group_size) for layer in manifest.layers} == {
        ("int4_asym", None),
        ("int8_asym", None),
    }


def test_the_same_request_again_does_no_work(folder, first, monkeypatch):
    forbid(monkeypatch, (ExportRunner, "__init__"))
    assert run_job(folder, checkpoint("llava"), group_size=32)[1] == first[1]


def test_a_repeat_under_another_name_records_that_name(folder, first, monkeypatch, tmp_path):
    forbid(monkeypatch, (ExportRunner, "__init__"))
    copy = shutil.copytree(checkpoint("llava"), tmp_path / "elsewhere")

    bundle, manifest = run_job(folder, copy, group_size=32)

    assert (manifest.source.model, weights_of(manifest)) == (str(copy), weights_of(first[1]))
    for name in ("manifest.json", "report.html", "README.md"):
        assert "elsewhere" in (bundle / name).read_text()
        assert checkpoint("llava").name not in (bundle / name).read_text()
    assert (
        (bundle / "report.html").read_text().count("<img") == (first[0] / "report.html").read_text().count("<img") > 0
    )
    assert all(file_sha256(bundle / file.path) == file.sha256 for file in manifest.files)


def test_a_flipped_bit_in_every_cached_file_changes_no_weight(tmp_path):
    _, sound = run_job(tmp_path, checkpoint("llava"), method="fast", progress_url=str(tmp_path / "shared"))
    cached = [path for path in (tmp_path / "cache_dir/slots").glob("*/*/files/**/*") if not path.is_symlink()]
    layers = [path for path in (tmp_path / "shared").iterdir() if not path.suffix]
    assert {"bundles", "exports", "embeddings", "layers"} <= {part for path in cached for part in path.parts}
    for path in filter(Path.is_file, cached + layers):
        flip_bit(path)

    bundle, again = run_job(tmp_path, checkpoint("llava"), method="fast", progress_url=str(tmp_path / "shared"))

    assert weights_of(again) == weights_of(sound)
    assert all(file_sha256(bundle / file.path) == file.sha256 for file in again.files)


def test_no_repair_turns_layers_into_floats(folder):
    error = refusal(run_job, folder, checkpoint("llava"), backup_precision="none", quality={"max_kl": 1e-3})
    assert (error.code, "no backup precision" in error.message) == (ErrorCode.QUALITY_NOT_MET, True)


def test_a_dataset_that_the_recipe_does_not_calibrate_on_gets_a_notice(folder):
    _, manifest = run_job(folder, checkpoint("llava"), weight_format="int8", dataset="contextual")
    assert any("the dataset does not change its weights" in notice for notice in manifest.notices)


def test_a_recipe_that_leaves_every_layer_in_float_is_refused(folder):
    error = refusal(run_job, folder, checkpoint("llava"), backup_precision="none", ratio=1e-4)
    assert "was left in float, so it is not int4" in error.message


def test_bf16_matmuls_give_as_good_a_model(folder, first, monkeypatch):
    monkeypatch.setenv("VLMFARM_BF16", "1")
    _, manifest = run_job(folder, checkpoint("llava"), group_size=32, quality={"publish_samples": True})
    monkeypatch.setenv("VLMFARM_BF16", "0")
    _, plain = run_job(folder, checkpoint("llava"), group_size=32, group_size_fallback="error")
    assert weights_of(manifest) != weights_of(plain)
    assert manifest.quality.kl < 1.3 * plain.quality.kl


def test_more_effort_sees_more_tokens_and_errs_less(tmp_path, whole_answers):
    fast, best = (
        run_job(tmp_path, checkpoint("llava"), method=method, num_samples=12)[1] for method in ("fast", "best")
    )
    assert (fast.calibration.samples, best.calibration.samples) == (8, 12)
    assert best.calibration.tokens > 4 * fast.calibration.tokens
    assert best.quality.kl < fast.quality.kl


def test_a_group_size_that_does_not_fit_is_refused_before_the_export(tmp_path, monkeypatch):
    forbid(monkeypatch, (ExportRunner, "call"))
    error = refusal(run_job, tmp_path, checkpoint("llava"), group_size=256)
    assert "Sizes that fit: 128, 64, 32, 16" in error.message
    assert not list(tmp_path.glob("bundle-*"))


def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    request = engine_request(tmp_path, {"model": str(checkpoint("llava"))})
    request.out_dir.mkdir()
    (request.out_dir / "notes.txt").write_text("mine")
    assert refusal(run_engine, request, print).code == ErrorCode.INVALID_REQUEST
    assert [path.name for path in request.out_dir.iterdir()] == ["notes.txt"]


def start_engine(folder, model, **fields):
    """Two threads, so that the export runs in its child process."""
    folder.mkdir()
    request = engine_request(folder, {"model": str(model), "quantization": {"num_samples": 6}}, **fields)
    (folder / "request.json").write_text(request.model_dump_json())
    command = [sys.executable, "-m", "vlmfarm_engine", folder / "request.json"]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True)


def finish(engine, folder):
    messages = [json.loads(line).get("message") for line in engine.stdout]
    assert engine.wait() == 0, messages
    return Manifest.model_validate_json((folder / "out_dir" / "manifest.json").read_bytes()), messages


def test_a_killed_job_goes_on_at_another_worker_and_gives_the_same_bytes(tmp_path):
    model, shared = build("llava", tmp_path / "model", layers=6, mlp=320), str(tmp_path / "shared")
    with start_engine(tmp_path / "killed", model, progress_url=shared) as engine:
        next(line for line in engine.stdout if "Solved layer 2 of 6" in line)
        engine.send_signal(signal.SIGKILL)
    with start_engine(tmp_path / "resumed", model, progress_url=shared) as engine:
        resumed, messages = finish(engine, tmp_path / "resumed")
    with start_engine(tmp_path / "unbroken", model) as engine:
        unbroken, _ = finish(engine, tmp_path / "unbroken")

    assert {"Restored layer 2 of 6", "Solved layer 6 of 6"} <= set(messages)
    assert weights_of(resumed) == weights_of(unbroken)
    assert {layer.group_size for layer in resumed.layers} == {128, 64, None}
    assert not list((tmp_path / "killed" / "scratch_dir").iterdir())


def test_a_quality_target_raises_the_fewest_layers_that_meet_it(folder):
    _, plain = run_job(folder, checkpoint("llava"), quality={"max_kl": 0.9})
    assert not plain.repairs
    _, manifest = run_job(folder, checkpoint("llava"), quality={"max_kl": plain.quality.kl * 0.6})

    assert plain.quality.kl * 0.3 < manifest.quality.kl <= plain.quality.kl * 0.6
    changed = {
        new.name for new, old in zip(manifest.layers, plain.layers, strict=True) if new.group_size != old.group_size
    }
    assert changed == {name for repair in manifest.repairs for name in repair.layers} != set()
    assert any(layer.precision == "int4_asym" for layer in manifest.layers)


def test_a_target_out_of_reach_fails_with_the_best_figure(folder):
    error = refusal(run_job, folder, checkpoint("llava"), quality={"max_kl": 1e-9})
    assert error.code == ErrorCode.QUALITY_NOT_MET
    assert "KL is " in error.message
    assert "every layer in int8" in error.message


def test_ratio_keeps_that_share_in_int4(folder):
    bundle, _ = run_job(folder, checkpoint("llava"), ratio=0.6)
    weights = [w for w in graph_weights(core.read_model(bundle / LANGUAGE_GRAPH)) if w.name != "lm_head"]
    counts = [(w.bits, w.shape[0] * w.shape[1]) for w in weights]
    assert 0.5 < sum(count for bits, count in counts if bits == 4) / sum(count for _, count in counts) <= 0.6
