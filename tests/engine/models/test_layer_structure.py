"""What is learnt from a layer's own code, against what that code is known to do."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.checkpoints import checkpoint
from tests.support.oracles import float32_model
from vlmfarm_engine.models.attention import Visibility, decoder_attention
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.float_model import structure
from vlmfarm_engine.models.float_model.decoder import FloatDecoder
from vlmfarm_engine.models.float_model.structure import BlockOutput, SharedInput

QKV, GATED = "q_proj k_proj v_proj", "gate_proj up_proj"


def steps_of(name, layer):
    return FloatDecoder(float32_model(open_family(checkpoint(name))), frozenset()).structure[layer].steps


def described(step):
    """`+` for an output that is added to the residual stream as it is, and `<` for where its scales are folded."""
    if isinstance(step, SharedInput):
        return " ".join(name.split(".")[-1] for name in step.names)
    text = step.name.split(".")[-1]
    if isinstance(step, BlockOutput):
        text += "+" * step.adds_to_residual + (f" < {step.source.split('.')[-1]}" if step.source else "")
    return text


@pytest.mark.parametrize(
    ("name", "layer", "expected"),
    [
        ("llava", 0, [QKV, "o_proj+ < v_proj", GATED, "down_proj+ < up_proj"]),
        ("llava_phi3", 0, ["qkv_proj", "o_proj+ < qkv_proj", "gate_up_proj", "down_proj+ < gate_up_proj"]),
        ("gemma3", 0, [QKV, "o_proj < v_proj", GATED, "down_proj < up_proj"]),
        (
            "gemma4",
            3,
            ["q_proj", "o_proj", GATED, "down_proj < up_proj", "per_layer_input_gate", "per_layer_projection"],
        ),
        ("gemma4_moe", 1, ["q_proj k_proj", "o_proj", GATED, "down_proj < up_proj", "proj", "experts"]),
        ("qwen3_5", 0, ["in_proj_qkv in_proj_z in_proj_b in_proj_a", "out_proj+", GATED, "down_proj+ < up_proj"]),
        ("qwen3_5_moe", 1, [QKV, "o_proj+ < v_proj", f"{GATED} shared_expert_gate", "down_proj < up_proj", "experts"]),
    ],
)
def test_each_shape_of_layer_is_found(name, layer, expected):
    assert list(map(described, steps_of(name, layer))) == expected


def test_scales_fold_into_the_rows_of_values_and_of_up_in_a_fused_projection():
    _, attention, _, mlp = steps_of("llava_phi3", 0)
    values = torch.arange(192, 256).view(2, 1, 32).expand(2, 2, 32)  # Two heads of queries share each head of values.

    assert attention.source_rows.tolist() == values.flatten().tolist()
    assert mlp.source_rows.tolist() == list(range(256, 512))


def test_a_row_that_looks_linear_by_chance_takes_no_scales(monkeypatch):
    monkeypatch.setattr(structure, "_linear_rows", lambda *_: torch.tensor([3]))

    assert steps_of("qwen3_5", 0)[1].source is None


@pytest.mark.parametrize("seed", range(12))
def test_windows_and_pictures_hide_and_show_the_right_tokens(seed):
    torch.manual_seed(seed)
    keys, window = int(torch.randint(2, 30, ())), [None, 1, 7][seed % 3]
    queries = keys if seed % 2 else int(torch.randint(1, keys, ()))
    is_image = (torch.rand(keys) < 0.7) & (queries == keys)
    query, (key, value) = torch.randn(1, 4, queries, 8), torch.randn(2, 1, 2, keys, 8)

    def sees(one, other):
        in_one_picture = bool(is_image[one : other + 1].all())
        return (other <= one or in_one_picture) and one - other < (window or keys)

    mask = torch.tensor([[sees(one, other) for other in range(keys)] for one in range(keys - queries, keys)])
    expected = scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)

    actual = decoder_attention(query, key, value, 0.3, Visibility(window, True), is_image[-queries:])
    torch.testing.assert_close(actual, expected)
