from typing import get_args

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from vlmfarm_core.spec import (
    NNCF_ALGORITHMS,
    CompressionSpec,
    JobSpec,
    Method,
    Quantization,
    SensitivityMetric,
    WeightFormat,
)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"method": "best", "awq": True}, "awq needs method nncf"),
        ({"method": "fast", "weight_format": "nf4"}, "weight_format nf4 needs method nncf"),
        ({"method": "fast", "backup_precision": "none"}, "backup_precision none needs method nncf"),
        ({"gptq": True, "lora_correction": True}, "gptq and lora_correction"),
        ({"weight_format": "int8", "ratio": 0.5}, "ratio 0.5 cannot be used with weight_format int8"),
        ({"weight_format": "int8", "awq": True}, "awq cannot"),
        ({"weight_format": "int8", "group_size": 64}, "only a group_size of -1"),
        ({"weight_format": "fp16", "sym": True, "group_size": 64}, "sym, group_size 64 cannot"),
        ({"weight_format": "mxfp4", "group_size": 64}, "only a group_size of 32"),
        ({"weight_format": "mxfp4", "scale_estimation": True}, "scale_estimation cannot"),
        ({"weight_format": "nvfp4", "group_size_fallback": "adjust"}, "adjust cannot"),
        ({"weight_format": "codebook"}, "only together"),
        ({"weight_format": "codebook", "codebook": "1,0"}, "above the one before"),
        ({"quant_mode": "int8", "weight_format": "nf4"}, "quant_mode cannot"),
        ({"quant_mode": "int4_f8e4m3", "method": "best"}, "needs method nncf"),
        ({"smooth_quant_alpha": 0.5}, "needs quant_mode"),
        ({"weight_format": "cb4", "lora_correction": True}, "lora_correction cannot"),
        ({"ratio": 0, "backup_precision": "none"}, "compress nothing"),
        ({"group_size": 0}, "must be positive"),
        ({"group_size": -2}, "must be positive"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(flags, words):
    with pytest.raises(ValidationError, match=words):
        Quantization(**flags)


@pytest.mark.parametrize(
    ("flags", "method", "needs_data"),
    [
        ({}, "auto", True),
        ({"sym": True, "group_size": -1, "ratio": 0.8, "backup_precision": "int8_sym"}, "auto", True),
        ({"method": "best", "group_size": 128, "group_size_fallback": "adjust"}, "best", True),
        ({"method": "nncf"}, "nncf", False),
        ({"awq": True}, "nncf", True),
        ({"method": "auto", "gptq": True}, "nncf", True),
        ({"weight_format": "int8", "group_size": -1}, "nncf", False),
        ({"all_layers": True, "weight_format": "int3"}, "auto", True),
        ({"weight_format": "int2", "method": "nncf"}, "nncf", False),
        ({"group_size_fallback": "ignore"}, "nncf", False),
        ({"method": "nncf", "ratio": 0.8}, "nncf", False),
        ({"method": "nncf", "ratio": 0.8, "dataset": "textvqa"}, "nncf", True),
        ({"ratio": 0.8, "sensitivity_metric": "weight_quantization_error", "dataset": "textvqa"}, "nncf", False),
        ({"ratio": 0.8, "sensitivity_metric": "max_activation_variance"}, "nncf", True),
    ],
)
def test_the_flags_decide_the_method_and_whether_it_reads_samples(flags, method, needs_data):
    recipe = Quantization(**flags)

    assert (recipe.method, recipe.needs_data) == (method, needs_data)


CHOICES = {
    "weight_format": get_args(WeightFormat),
    "method": get_args(Method),
    "group_size": (None, -1, 32),
    "group_size_fallback": (None, "error", "ignore", "adjust"),
    "ratio": (0, 0.5, 1),
    "backup_precision": (None, "none", "int8_sym"),
    "sensitivity_metric": get_args(SensitivityMetric),
    **dict.fromkeys(("sym", "all_layers", *NNCF_ALGORITHMS), (False, True)),
}
FLAGS = st.sampled_from([(name, value) for name, values in CHOICES.items() for value in values])


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(FLAGS, max_size=4), st.booleans())
def test_a_recipe_survives_being_stored(flags, exclude_unset):
    try:
        recipe = Quantization(**dict(flags))
    except ValidationError:
        reject()

    assert Quantization.model_validate_json(recipe.model_dump_json(exclude_unset=exclude_unset)) == recipe


@pytest.mark.parametrize(("flags", "cause"), [({"awq": True}, "runs in NNCF"), ({"ratio": 0.5}, "with a ratio")])
def test_smallest_is_refused_with_a_recipe_that_leaves_it_no_choice(flags, cause):
    with pytest.raises(ValidationError, match=cause):
        CompressionSpec(model="m", quantization=flags, quality={"smallest": True})


def test_metadata_is_measured_without_spaces():
    assert JobSpec(model="org/model", metadata={"a": [0] * 7497}).metadata  # 15,001 bytes
