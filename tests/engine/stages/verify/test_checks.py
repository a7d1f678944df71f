"""One check at a time, on bundles made by plain rounding. test_planted_faults.py goes through whole jobs."""

import json
import os

import numpy as np
import pytest
from openvino import opset13 as ops
from safetensors.torch import load_file, save_file

from tests.support.bundles import (
    change_paged_positions,
    copy_of_bundle,
    multiply_scales,
    reroute,
    rewrite,
    rounded_bundle,
    verifier_of,
)
from tests.support.checkpoints import build, float_export
from tests.support.inputs import builtin_checks
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.graphs import compiled
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.matmul import torch_threads
from vlmfarm_engine.models.runtimes.paged_runner import PagedRunner
from vlmfarm_engine.models.runtimes.serving import Reply
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.stages.export.float_export import export_float
from vlmfarm_engine.stages.paged_attention import convert_to_paged_attention
from vlmfarm_engine.stages.verify import cases, gate, verdicts
from vlmfarm_engine.stages.verify.budget import CheckBudget

VISION_GRAPH = "openvino_vision_embeddings_model.xml"


@pytest.fixture(scope="module")
def verifier():
    return verifier_of(float_export("smolvlm"))


@pytest.fixture
def bundle(tmp_path):
    return copy_of_bundle("smolvlm", tmp_path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_healthy_bundle_passes_in_the_paged_runner(verifier, bundle):
    findings = verifier.run(bundle)

    assert findings.passed, findings.cause
    assert 0 < findings.quality.kl_error < findings.quality.kl < 0.2
    assert [figures.runtime.split(",")[0] for figures in findings.runtimes] == ["paged runner"]
    (figures,) = findings.runtimes
    assert (figures.pictures, figures.prompt_tokens) == (1, len(verifier.baseline.gate.pictured.prompt))
    assert min(figures.first_token_seconds, figures.tokens_per_second, figures.batch_tokens_per_second) > 0
    assert findings.quality.tokens > 48 * findings.quality.samples
    lengths = {(bool(case.sample.pictures), 900 < len(case.prompt) < 1100) for case in verifier.baseline.gate.cases}
    assert lengths == {(False, False), (False, True), (True, False), (True, True)}


@pytest.mark.parametrize(
    ("plant", "named"),
    [
        (lambda b: (b / "openvino_detokenizer.bin").unlink(), "openvino_detokenizer.bin is missing"),
        (lambda b: (b / "paged/load.py").unlink(), "paged/load.py is missing"),
        (lambda b: (b / "paged/attention.json").write_text("{}"), "paged/openvino_language_model.xml does not run"),
        (lambda b: (b / "processor_config.json").write_text("{"), "processor file is unusable"),
        (lambda b: (b / "chat_template.jinja").write_text("<image> Hi"), "chat template gives other tokens"),
        (lambda b: edit_json(b / "generation_config.json", eos_token_id=77), "generation_config.json has other end"),
        (lambda b: multiply_scales(b / LANGUAGE_GRAPH, "1.mlp.up_proj", 0.01), "layers.1.mlp.up_proj in"),
        (lambda b: multiply_scales(b / LANGUAGE_GRAPH, "lm_head", np.inf), "lm_head in .* scales that are not finite"),
        (lambda b: multiply_scales(b / VISION_GRAPH, "0.mlp.fc1", 100), f"0.mlp.fc1 in {VISION_GRAPH} has weights 1"),
        (lambda b: change_paged_positions(b, lambda at: ops.minimum(at, np.int64(500))), "positions or cache"),
    ],
)
def test_a_structural_fault_is_named_and_not_worth_repairing(verifier, bundle, plant, named):
    plant(bundle)

    findings = verifier.run(bundle)

    assert (findings.passed, findings.repairable) == (False, False)
    with pytest.raises(VlmfarmError, match=named):
        raise findings.error()


def test_a_tokenizer_of_another_model_is_named(verifier, bundle):
    for path in float_export("llava").glob("openvino_*tokenizer.*"):
        (bundle / path.name).write_bytes(path.read_bytes())

    cause = verifier.run(bundle).cause

    assert "openvino_tokenizer.xml splits" in cause
    assert "openvino_detokenizer.xml does not give back" in cause


def test_a_detokenizer_that_crashes_genai_is_a_finding(verifier, bundle):
    weights = bundle / "openvino_detokenizer.bin"
    weights.write_bytes(b"\x7f" * weights.stat().st_size)

    assert "openvino_detokenizer.xml does not" in verifier.run(bundle).cause


@pytest.mark.parametrize("name", ["openvino_vision_embeddings_model.bin", VISION_GRAPH, "openvino_tokenizer.bin"])
def test_a_short_file_is_a_disk_error(verifier, bundle, name):
    os.truncate(bundle / name, (bundle / name).stat().st_size // 2)
    with pytest.raises(VlmfarmError, match=f"{name} is cut short") as caught:
        verifier.run(bundle)
    assert caught.value.code == ErrorCode.DISK_FULL


@pytest.mark.parametrize(
    ("recipe", "named"),
    [({"sym": True}, "is int4_asym, not int4_sym"), ({"group_size": 64}, "has groups of 32, not 64")],
)
def test_another_precision_than_the_recipes_is_refused(bundle, recipe, named):
    assert named in verifier_of(float_export("smolvlm"), quantization=recipe).run(bundle).cause


@pytest.mark.parametrize(("graph", "named"), [(LANGUAGE_GRAPH, "was left in bf16"), (VISION_GRAPH, "not int8_sym")])
def test_a_part_left_in_float_is_refused(verifier, bundle, graph, named):
    for path in float_export("smolvlm").glob(graph.replace(".xml", ".*")):
        (bundle / path.name).write_bytes(path.read_bytes())
    assert named in verifier.run(bundle).cause


def test_a_broken_model_fails_even_a_recipe_that_asks_for_loss(verifier, bundle):
    for layer in ("0.self_attn.o_proj", "1.mlp.down_proj"):
        multiply_scales(bundle / LANGUAGE_GRAPH, layer, -3)
    convert_to_paged_attention(bundle)

    findings = verifier.run(bundle)

    assert (findings.passed, findings.repairable, findings.quality.verdict) == (False, True, "poor")
    assert "Check 'quality floor' failed: The bundle is broken" in findings.cause


def test_a_poor_bundle_fails_with_default_options_only(verifier, bundle):
    multiply_scales(bundle / LANGUAGE_GRAPH, "lm_head", 0.6)  # The same first choices, with far less confidence.
    convert_to_paged_attention(bundle)

    asked_for, by_default = verifier.run(bundle), verifier_of(float_export("smolvlm"), quantization={}).run(bundle)

    assert (asked_for.passed, asked_for.quality.verdict) == (True, "poor"), asked_for.cause
    assert (by_default.passed, by_default.repairable) == (False, True)
    assert "Check 'quality floor' failed: The bundle is poor" in by_default.cause


def test_samples_are_scored_until_the_interval_decides_the_target(bundle):
    def run(max_kl):
        return verifier_of(float_export("smolvlm"), builtin_checks(20), quality={"max_kl": max_kl}).run(bundle)

    far = run(1e-4)
    near = run(far.quality.kl)

    assert (far.repairable, far.error().code) == (True, ErrorCode.QUALITY_NOT_MET)
    assert f"KL is {far.quality.kl:.3g}" in far.cause
    assert near.quality.samples > 8
    assert near.quality.samples == 20 or abs(near.quality.kl - far.quality.kl) >= near.quality.kl_error


def test_only_fast_leaves_a_bundle_between_good_and_fair_after_one_round(bundle, monkeypatch):
    def quality(method):
        verifier = verifier_of(float_export("smolvlm"), builtin_checks(12), quantization={"method": method})
        return verifier.run(bundle).quality

    monkeypatch.setattr(verdicts, "_KL", (quality("fast").kl, 1))

    fast, best = quality("fast"), quality("best")
    assert (fast.samples, fast.decided, best.samples) == (8, False, 12)


@pytest.mark.parametrize("start", [0, 60])
def test_the_gate_refuses_a_stretch_of_arbitrary_tokens_wherever_it_is(verifier, bundle, monkeypatch, start):
    def serve(runner, samples, limits, real=PagedRunner.serve):
        served = real(runner, samples, limits)
        if samples[0] == cases.SHORT:
            tokens = served.replies[-1].tokens[:start]
            served.replies[-1] = Reply([*tokens, *range(100, 124)], ended=True)
        return served

    monkeypatch.setattr(PagedRunner, "serve", serve)

    findings = verifier.run(bundle)

    assert (findings.passed, findings.repairable) == (False, True)
    assert "tokens with a picture the answer is far from" in findings.cause


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_logits_that_are_not_finite_only_on_long_prompts_are_refused(tmp_path, family):
    def spoil(model):
        tokens = ops.reduce_prod(ops.shape_of(model.input("inputs_embeds")), [0])
        root = ops.sqrt(ops.convert(ops.subtract(np.int64(128 * 500), tokens), "f32"))
        reroute(model.output("logits").get_node().input_value(0), lambda x: ops.add(x, ops.subtract(root, root)))
        model.output(0).set_names({"logits"})

    bundle = copy_of_bundle(family, tmp_path)
    rewrite(bundle / LANGUAGE_GRAPH, spoil)
    convert_to_paged_attention(bundle)

    findings = verifier_of(float_export(family)).run(bundle)

    assert findings.repairable
    assert "the logits are not finite" in findings.cause


@pytest.mark.parametrize("publish", [False, True])
def test_the_users_samples_are_shown_only_on_request(bundle, publish):
    own = [Sample([sample.pictures[0], "What does our secret plan say?"]) for sample in builtin_checks(3)[1:]]

    findings = verifier_of(float_export("smolvlm"), own, quality={"publish_samples": publish}).run(bundle)

    assert findings.passed
    assert ("secret" in repr([findings.examples, findings.checks])) == publish
    assert any(own[0].pictures[0] in pictures for _, pictures in findings.examples) == publish


def test_a_large_model_still_meets_a_long_prompt_with_a_picture(tmp_path):
    verifier = verifier_of(float_export("llava"), budget=CheckBudget(is_reduced=True, long_prompt_pictures=(1,)))

    findings = verifier.run(copy_of_bundle("llava", tmp_path))

    paged, sdpa = findings.checks[-2:]
    assert findings.passed, findings.cause
    assert ("PagedAttention" in paged.name, "SDPA" in sdpa.name) == (True, True)
    assert ("with a picture" in paged.detail, "with a picture" in sdpa.detail) == (True, False)
    assert [figures.pictures for figures in findings.runtimes] == [1, 0, 1]


def test_a_bundle_that_genai_cannot_load_is_refused_with_its_reason(tmp_path):
    bundle = copy_of_bundle("llava", tmp_path)
    tokenizer = bundle / "openvino_tokenizer.xml"
    tokenizer.write_text(tokenizer.read_text().replace("endfor", "endfour"))

    findings = verifier_of(float_export("llava")).run(bundle)

    assert (findings.passed, findings.repairable) == (False, False)
    assert "the chat template does not run" in findings.cause
    assert "endfour" in findings.cause


def test_a_bundle_that_genai_cannot_serve_is_refused_at_once(tmp_path, monkeypatch):
    bundle = copy_of_bundle("llava", tmp_path)
    monkeypatch.setattr(gate, "genai_settings", lambda: {"GenAI": {"ATTENTION_BACKEND": "unknown"}})

    findings = verifier_of(float_export("llava")).run(bundle)

    assert (findings.passed, findings.repairable) == (False, False)
    assert "the runtime cannot serve the bundle" in findings.cause


def test_a_model_with_flat_logits_passes_and_wrong_positions_in_it_do_not(tmp_path):
    """As transformers initialises it: attention is nearly even, and greedy answers loop."""
    weights = build("llava", tmp_path / "source", tied=True) / "model.safetensors"
    tensors = load_file(weights)
    save_file({k: v * 0.02 / v.std() if v.ndim > 1 else v**0 for k, v in tensors.items()}, weights, {"format": "pt"})
    export_float(weights.parent, tmp_path / "export")
    bundle, verifier = rounded_bundle(tmp_path / "export", tmp_path / "bundle"), verifier_of(tmp_path / "export")

    findings = verifier.run(bundle)
    assert findings.passed, findings.cause
    assert verifier.baseline.float_answers.ever_ran_away

    change_paged_positions(bundle, lambda at: ops.minimum(at, np.int64(500)))
    assert "positions or cache are wrong" in verifier.run(bundle).cause


@pytest.mark.parametrize(("threads", "precision"), [(2, "bf16"), (1, "f32")])
def test_a_cpu_with_amx_is_gated_in_bf16_unless_one_thread_would_crash(monkeypatch, threads, precision):
    class Xeon:
        def get_property(self, device, name):
            return ["BF16", "FP32", "INT8"]

    monkeypatch.setattr(compiled, "core", Xeon())
    monkeypatch.setattr(compiled, "instruction_sets", lambda: ["amx_bf16"])
    with torch_threads(threads):
        settings = [compiled.thread_settings() | own for own in gate.genai_settings().values()]
    assert [(own["ATTENTION_BACKEND"], own["INFERENCE_PRECISION_HINT"]) for own in settings] == [
        ("PA", precision),
        ("SDPA", precision),
    ]
