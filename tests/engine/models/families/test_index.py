import json
import subprocess
import sys
from pathlib import Path

import pytest
from optimum.exporters.openvino.utils import MULTI_MODAL_TEXT_GENERATION_MODELS

from tests.support.inputs import refusal
from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.models.families import check_supported, family_specs
from vlmfarm_engine.models.families.base.family import open_family


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "paligemma"}, "'paligemma'"),
        ({"model_type": "gemma3n"}, "several residual streams"),
        ({}, "None"),
        ({"model_type": ["llava"]}, "['llava']"),
        ({"model_type": "llava", "mm_vision_tower": "clip"}, "no text_config"),
        ({"model_type": "llava", "text_config": {"model_type": "gemma2"}}, "'gemma2'"),
    ],
)
def test_a_refusal_names_its_cause_and_the_supported_families(config, cause):
    error = refusal(check_supported, config)

    assert error.code == ErrorCode.UNSUPPORTED_MODEL
    assert cause in error.message
    assert all(entry.title in error.message for entry in family_specs().values())


def test_every_type_that_optimum_intel_exports_is_supported_or_explained():
    command = [sys.executable, "-m", "vlmfarm", "families", "--json"]
    listed = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    supported = {family["model_type"] for family in listed["supported"]}

    assert supported ^ set(listed["unsupported"]) == {*MULTI_MODAL_TEXT_GENERATION_MODELS, "hunyuan_vl"}
    manual = (Path(__file__).parents[4] / "docs" / "families.md").read_text()
    assert [name for name in (*supported, *listed["unsupported"]) if f"`{name}`" not in manual] == []


def test_a_text_config_without_a_type_is_llamas():
    check_supported({"model_type": "llava", "text_config": {}})


@pytest.mark.parametrize("content", ['{"model_type": "lla', "[]"])
def test_a_damaged_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_text(content)

    error = refusal(open_family, tmp_path)

    assert (error.code, "config.json" in error.message) == (ErrorCode.INVALID_MODEL, True)


def test_the_index_loads_no_model_library():
    code = "import sys, vlmfarm_engine.models.families as index; index.family_specs(); "
    code += "sys.exit(bool({'torch', 'transformers', 'openvino'} & set(sys.modules)))"

    subprocess.run([sys.executable, "-c", code], check=True)
