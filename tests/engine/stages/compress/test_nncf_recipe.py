from collections import Counter

import numpy as np
import pytest

from tests.support.checkpoints import build, checkpoint, float_export
from tests.support.inputs import engine_request, refusal
from tests.support.jobs import reuse_traced_graphs
from tests.support.oracles import Blotches
from vlmfarm_core.errors import ErrorCode
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.graphs.compiled import EXACT, core
from vlmfarm_engine.models.graphs.files import LANGUAGE_GRAPH
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.pipeline.run import run
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.stages.compress.nncf_recipe import compress_with_nncf
from vlmfarm_engine.stages.export.float_export import export_float

HEAD = {("int8_asym", None): 1}


def prompts_of(export):
    model = GraphModel(open_family(export), EXACT)
    return [model.embed(Sample([Blotches(60 + 30 * index, 90), "What is in this picture?"])) for index in range(4)]


def compress(export, prompts=(), **flags):
    graph, recipe = core.read_model(export / LANGUAGE_GRAPH), Quantization(method="nncf", **flags)
    return compress_with_nncf(graph, recipe, open_family(export).feeder, prompts)


def grids(layers):
    return Counter((layer.precision, layer.group_size) for layer in layers)


def logits(graph, prompt):
    # Qwen3-VL's feeder gives its extra inputs only to a graph that has them.
    feed = open_family(checkpoint("qwen3_vl")).feeder.language_inputs(graph, prompt)
    return core.compile_model(graph, "CPU", EXACT).create_infer_request().infer(feed)[0]


def error_of(graph, export, prompt):
    expected = logits(core.read_model(export / LANGUAGE_GRAPH), prompt)
    return np.std(logits(graph, prompt) - expected) / np.std(expected)


@pytest.fixture(scope="module")
def export():
    return float_export("llava")


@pytest.fixture(scope="module")
def prompts(export):
    return prompts_of(export)


@pytest.fixture(scope="module")
def odd_export(tmp_path_factory):
    """One layer: six projections are 192 wide, and one is 80."""
    folder = tmp_path_factory.mktemp("odd")
    export_float(build("llava", folder / "source", hidden=192, mlp=80, layers=1), folder / "export")
    return folder / "export"


@pytest.mark.parametrize(
    ("flags", "expected", "most_error"),
    [
        ({"weight_format": "fp32"}, {("fp32", None): 15}, 1e-5),
        ({"weight_format": "fp16"}, {("fp16", None): 15}, 1e-3),
        ({"weight_format": "int8"}, {("int8_asym", None): 15}, 0.03),
        ({"weight_format": "int8", "sym": True}, {("int8_sym", None): 15}, 0.03),
        ({}, {("int4_asym", 128): 14} | HEAD, 0.3),
        ({"sym": True, "group_size": 32}, {("int4_sym", 32): 14} | HEAD, 0.3),
        ({"group_size": -1, "all_layers": True}, {("int4_asym", None): 15}, 0.3),
        ({"ratio": 0, "backup_precision": "int8_sym"}, {("int8_sym", None): 15}, 0.03),
        ({"backup_precision": "none"}, {("int4_asym", 128): 14, ("bf16", None): 1}, 0.3),
        ({"weight_format": "int3"}, {("int3_sym", 64): 14} | HEAD, 0.5),
        ({"weight_format": "int2"}, {("int2_sym", 64): 14} | HEAD, 0.9),
        ({"weight_format": "nf4"}, {("nf4", 128): 14} | HEAD, 0.3),
        ({"weight_format": "cb4"}, {("cb4", None): 14} | HEAD, 0.3),
        ({"weight_format": "codebook", "codebook": list(range(-7, 8))}, {("cb4", None): 14} | HEAD, 0.4),
        ({"weight_format": "nvfp4"}, {("nvfp4", 16): 14} | HEAD, 0.3),
        ({"weight_format": "mxfp4"}, {("mxfp4", 32): 14, ("mxfp8_e4m3", 32): 1}, 0.3),
        ({"weight_format": "fp4"}, {("fp4", 128): 14, ("fp8_e4m3", 128): 1}, 0.3),
        ({"weight_format": "mxfp8_e4m3"}, {("mxfp8_e4m3", 32): 15}, 0.1),
        ({"weight_format": "fp8_e4m3"}, {("fp8_e4m3", 128): 15}, 0.1),
    ],
    ids=str,
)
def test_each_format_gives_its_precision_and_runs(export, prompts, flags, expected, most_error):
    graph, layers = compress(export, **flags)

    assert grids(layers) == expected
    assert error_of(graph, export, prompts[0]) < most_error


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, {("int4_asym", 64): 6, ("int4_asym", 16): 1} | HEAD),
        ({"group_size": 128, "group_size_fallback": "adjust"}, {("int4_asym", 64): 6, ("int8_asym", None): 2}),
        ({"group_size": 64, "group_size_fallback": "ignore"}, {("int4_asym", 64): 6, ("bf16", None): 1} | HEAD),
        ({"weight_format": "fp4"}, {("fp4", 16): 7, ("fp8_e4m3", 16): 1}),
    ],
    ids=str,
)
def test_a_layer_stays_in_float_only_when_that_is_asked_for(odd_export, flags, expected):
    assert grids(compress(odd_export, **flags)[1]) == expected


@pytest.mark.parametrize("flags", [{"group_size": 64}, {"group_size_fallback": "error"}, {"weight_format": "mxfp4"}])
def test_groups_that_do_not_fit_are_refused(odd_export, flags):
    error = refusal(compress, odd_export, **flags)

    assert error.code == ErrorCode.INVALID_REQUEST
    assert "80" in error.message and "divides 16" in error.message


@pytest.mark.parametrize("metric", [None, "hessian_input_activation", "mean_activation_magnitude"])
def test_a_ratio_bounds_the_share_of_int4(export, prompts, metric):
    _, layers = compress(export, prompts, ratio=0.5, sensitivity_metric=metric)

    assert set(grids(layers)) == {("int4_asym", 128), ("int8_asym", None)}
    assert 3 <= grids(layers)["int4_asym", 128] <= 11


def test_a_codebook_that_is_fitted_to_the_data_beats_even_levels(export, prompts):
    fitted, _ = compress(export, prompts, weight_format="adaptive_codebook")
    even, _ = compress(export, weight_format="codebook", codebook=list(range(-7, 8)))

    assert error_of(fitted, export, prompts[0]) < error_of(even, export, prompts[0])


@pytest.mark.parametrize("algorithm", ["scale_estimation", "gptq", "lora_correction"])
def test_a_data_aware_algorithm_lowers_the_error_and_is_recorded(algorithm):
    export = float_export("qwen3_vl")  # the graph with the most kinds of input
    prompts = prompts_of(export)

    graph, layers = compress(export, prompts, **{algorithm: True})

    assert error_of(graph, export, prompts[0]) < error_of(compress(export)[0], export, prompts[0])
    assert [layer.method for layer in layers] == [f"nncf+{algorithm}"] * 14 + ["nncf"]


def test_awq_is_recorded_only_where_it_ran(export, prompts):
    _, layers = compress(export, prompts, awq=True)

    assert [layer.name for layer in layers if "awq" in layer.method] == [f"layers.{n}.mlp.down_proj" for n in (0, 1)]


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ({"weight_format": "int4", "dataset": "contextual", "awq": True, "num_samples": 4}, "int4_asym"),
        ({"lora_correction": True, "num_samples": 4}, "int4_asym"),
        ({"weight_format": "fp16"}, "fp16"),
        ({"weight_format": "mxfp4"}, "mxfp4"),
        ({"weight_format": "nvfp4"}, "nvfp4"),
    ],
    ids=str,
)
def test_a_recipe_passes_every_check_of_a_job(tmp_path, monkeypatch, flags, precision):
    reuse_traced_graphs(monkeypatch, "llava")
    manifest = run(engine_request(tmp_path, {"model": str(checkpoint("llava")), "quantization": flags}), lambda _: None)

    assert (manifest.recipe.method, manifest.layers[0].precision, manifest.repairs) == ("nncf", precision, [])
    assert (manifest.calibration is not None) == ("num_samples" in flags)
    assert any("contextual" in notice for notice in manifest.notices) == ("dataset" in flags)
