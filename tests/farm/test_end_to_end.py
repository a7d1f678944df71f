"""The main job with the real engine: POST /jobs to a bundle that answers."""

import shutil

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.farm import Farm
from vlmfarm_core.manifest import Manifest
from vlmfarm_storage.objects import open_store

RECIPE = {"num_samples": 4}
STAGES = {"fetch", "export", "calibrate", "compress", "page", "verify", "publish"}


def compress_twice(farm, model, folder):
    job = farm.wait(farm.submit(model, quantization=RECIPE), timeout=800)
    manifest = Manifest.model_validate_json((farm.download(job["id"], folder) / "manifest.json").read_bytes())

    assert job["attempt"] == 1
    assert manifest.checks
    assert all(check.passed for check in manifest.checks)
    assert set(manifest.timings) == STAGES == {event["stage"] for event in farm.events(job["id"], "progress")}
    assert any("int4" in layer.precision for layer in manifest.layers)
    assert any(file.path.startswith("paged/") for file in manifest.files)

    again = farm.wait(farm.submit(model, quantization=RECIPE, name="again"))
    assert again["result"] == job["result"] | {"shared": True}
    farm.assert_tidy()


def test_llava_from_s3_on_postgresql_valkey_and_seaweedfs(tmp_path, cluster, s3_url):
    source, store = checkpoint("llava"), open_store(s3_url)
    for path in filter(lambda path: path.is_file(), source.rglob("*")):
        store.put_file(f"llava/{path.relative_to(source)}", path)

    with Farm(tmp_path, cluster, real_engine=True, source_roots=s3_url) as farm:
        compress_twice(farm, f"{s3_url}/llava", tmp_path / "bundle")

    import openvino_genai

    pipeline = openvino_genai.VLMPipeline(tmp_path / "bundle", "CPU", ATTENTION_BACKEND="PA")
    assert pipeline.generate("Hello", max_new_tokens=3, ignore_eos=True).perf_metrics.get_num_generated_tokens() == 3


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm"), real_engine=True) as farm:
        yield farm


def test_smolvlm_on_the_embedded_defaults(embedded, tmp_path):
    compress_twice(embedded, shutil.copytree(checkpoint("smolvlm"), embedded.sources / "whole"), tmp_path)


def test_cut_off_weights_fail_once_and_are_named(embedded):
    model = shutil.copytree(checkpoint("smolvlm"), embedded.sources / "cut")
    weights = next(model.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-100])

    job = embedded.wait(embedded.submit(model), "failed")

    assert (job["error"]["code"], job["attempt"]) == ("invalid_model", 1)
    assert weights.name in job["error"]["message"]
    assert "Traceback" not in embedded.http.get(f"/jobs/{job['id']}/logs").text
    embedded.assert_tidy()
