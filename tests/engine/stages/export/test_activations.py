import pytest

from tests.support.checkpoints import checkpoint
from tests.support.jobs import run_job
from vlmfarm_engine.models.graphs.compiled import core
from vlmfarm_engine.models.graphs.files import graph_path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("activations")


@pytest.mark.parametrize(
    ("recipe", "in_vision", "in_language", "precision"),
    [
        ({"method": "fast"}, set(), set(), "int4_asym"),
        ({"method": "fast", "static_vision": True}, {"FakeQuantize"}, set(), "int4_asym"),
        ({"quant_mode": "int8", "smooth_quant_alpha": 0.5}, {"FakeQuantize"}, {"FakeQuantize"}, "int8_sym"),
        ({"quant_mode": "int4_f8e4m3"}, {"FakeConvert"}, {"FakeConvert"}, "int4_asym"),
    ],
    ids=str,
)
def test_activations_are_quantized_only_where_asked_and_pass_the_gate(
    folder, recipe, in_vision, in_language, precision
):
    bundle, manifest = run_job(folder, checkpoint("llava"), **recipe)

    def quantizers(part):
        kinds = {op.get_type_name() for op in core.read_model(graph_path(bundle, part)).get_ops()}
        return kinds & {"FakeQuantize", "FakeConvert"}

    assert (quantizers("vision_embeddings"), quantizers("language")) == (in_vision, in_language)
    assert manifest.layers[0].precision == precision
    assert any(check.name.startswith("gate: GenAI") for check in manifest.checks)
