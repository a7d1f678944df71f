"""int3, int2, the head in the recipe's format, and the search for the smallest bundle, through whole jobs."""

import pytest

from tests.support.checkpoints import checkpoint, float_export
from tests.support.inputs import refusal
from tests.support.jobs import run_job
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.graphs.weights import HEAD, graph_weights
from vlmfarm_engine.stages.export import stage as export_stage

ANY_KL = {"max_kl": 9}
FAMILY = "smolvlm"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


def weights(bundle):
    return graph_weights(core.read_model(bundle / LANGUAGE_GRAPH))


def test_int3_with_the_head_errs_less_than_nncfs(folder):
    recipe = {"weight_format": "int3", "all_layers": True, "sym": True, "quality": ANY_KL}
    (_, ours), (_, theirs) = (run_job(folder, checkpoint(FAMILY), method=own, **recipe) for own in ("auto", "nncf"))

    assert not ours.repairs
    assert {(layer.precision, layer.method) for layer in ours.layers} == {("int3_sym", "auto")}
    assert HEAD in {layer.name for layer in ours.layers}
    assert ours.quality.kl < 0.8 * theirs.quality.kl


@pytest.mark.parametrize("bits", [2, 3])
def test_narrow_weights_are_stored_narrow_and_served_by_the_int4_kernels(folder, bits):
    bundle, manifest = run_job(folder, checkpoint("llava"), weight_format=f"int{bits}", method="fast", quality=ANY_KL)

    narrow = [weight for weight in weights(bundle) if weight.bits == bits]
    assert {weight.precision for weight in narrow} == {f"int{bits}_asym"}
    assert all(weight.size < (bits + 0.3) * weight.shape[0] * weight.shape[1] / 8 for weight in narrow)
    assert any(check.name.startswith("gate: GenAI") for check in manifest.checks)
    served = core.compile_model(bundle / LANGUAGE_GRAPH, "CPU").get_runtime_model().get_ops()
    products = [node for node in served if node.get_rt_info()["layerType"].value == "FullyConnected"]
    assert {node.get_input_element_type(1).get_type_name() for node in products} == {"u4", "u8"}


def test_smallest_spends_a_loose_target_on_fewer_bits(folder):
    plain_bundle, plain = run_job(folder, checkpoint(FAMILY), method="fast", quality=ANY_KL)
    target = 5 * plain.quality.kl

    bundle, manifest = run_job(folder, checkpoint(FAMILY), method="fast", quality={"smallest": True, "max_kl": target})

    assert target / 3 < manifest.quality.kl <= target
    assert min(weight.bits for weight in weights(bundle)) < 4
    assert sum(weight.size for weight in weights(bundle)) < 0.8 * sum(weight.size for weight in weights(plain_bundle))


def test_smallest_is_refused_for_an_export(tmp_path):
    assert (
        "needs PyTorch weights" in refusal(run_job, tmp_path, float_export(FAMILY), quality={"smallest": True}).message
    )


def test_a_model_too_large_to_run_in_float_decodes_from_an_int8_copy(folder, monkeypatch, tmp_path):
    _, usual = run_job(folder, checkpoint(FAMILY), method="fast", quality=ANY_KL)
    monkeypatch.setattr(export_stage, "MOST_FLOAT_BYTES", 0)

    _, manifest = run_job(tmp_path, checkpoint(FAMILY), method="fast", quality=ANY_KL)

    (copy,) = tmp_path.glob(f"cache_dir/slots/other_graphs/*/files/{LANGUAGE_GRAPH}")
    assert {weight.bits for weight in weights(copy.parent)} == {8}
    assert manifest.quality.kl < 1.3 * usual.quality.kl
