import shutil

import numpy as np
import pytest
import torch
from torch import nn
from transformers import Idefics2VisionConfig
from transformers.models.idefics2.modeling_idefics2 import Idefics2VisionTransformer

from tests.support.checkpoints import build, checkpoint, float_export
from tests.support.checkpoints.minicpmv import tensor_shapes
from tests.support.oracles import Blotches, embed, filled, hollow, rewrite_config, rewrite_tensors, stored
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.models.families.base import torch_model
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.families.minicpmv.slices import Slicer
from vlmfarm_engine.models.families.minicpmv.vision import sincos_positions
from vlmfarm_engine.models.graphs.compiled import EXACT, CompiledGraphs
from vlmfarm_engine.samples.sample import Sample


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint("minicpmv"), tmp_path / "model")


def test_features_are_those_of_idefics_tower_and_torchs_attention(tmp_path):
    folder = build("minicpmv", tmp_path, hidden=256)  # two heads in the resampler
    family, sample = open_family(folder), Sample([Blotches(120, 90), "?"])
    (view,) = family.prompter.encode(sample)["pixel_values"]
    assert view.shape == (3, 7 * 14, 9 * 14)
    config = Idefics2VisionConfig(**family.configs.settings["vision_config"])
    patches = filled(Idefics2VisionTransformer(config), stored(folder, "vpm."))(view[None]).last_hidden_state[0]
    weights = stored(folder, "resampler.")
    norm = {n: filled(nn.LayerNorm(256, 1e-6), stored(folder, f"resampler.ln_{n}.")) for n in ("q", "kv", "post")}
    attention = filled(nn.MultiheadAttention(256, 2), stored(folder, "resampler.attn."))
    values = norm["kv"](patches @ weights["kv_proj.weight"].T)
    mixed, _ = attention(norm["q"](weights["query"]), values + sincos_positions(7, 9, 256), values)

    prompt = embed(folder, sample)

    torch.testing.assert_close(prompt.embeds[prompt.is_image], norm["post"](mixed) @ weights["proj"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("size", "overview", "grid", "piece"),
    [
        ((448, 448), (448, 448), (0, 0), None),
        ((100, 50), (630, 322), (0, 0), None),
        ((640, 480), (518, 392), (2, 1), (364, 546)),
        ((1344, 1344), (448, 448), (3, 3), (448, 448)),
        ((500, 4000), (154, 1274), (1, 8), (448, 448)),
    ],
)
def test_views_at_the_published_settings(size, overview, grid, piece):
    whole, rows = Slicer().cut(Blotches(*size).open())

    assert (whole.shape[2], whole.shape[1]) == overview
    assert [[(view.shape[2], view.shape[1]) for view in row] for row in rows] == [[piece] * grid[0]] * grid[1]


def test_the_prompt_numbers_the_pictures_and_breaks_the_rows():
    family = open_family(checkpoint("minicpmv"))

    ids = family.prompter.encode(Sample([Blotches(60, 60), Blotches(220, 220), "Why?"]))["input_ids"][0]

    row = "<slice>_</slice>" * 2
    turn = f"<image_id>0</image_id><image>_</image>\n<image_id>1</image_id><image>_</image>{row}\n{row}\nWhy?"
    assert f"user\n{turn}<|im_end|>" in family.prompter.tokenizer.decode(ids).replace("<unk>" * 8, "_")


@pytest.mark.parametrize("mark", [1.0, -np.inf], ids=["genai", "optimum-intel"])
def test_the_resampler_ignores_padding_however_it_is_marked(mark):
    graphs, random = CompiledGraphs(float_export("minicpmv"), EXACT), torch.Generator().manual_seed(0)
    features, positions = torch.randn(2, 9, 64, generator=random), torch.randn(9, 2, 128, generator=random)
    mask = torch.zeros(2, 9)
    mask[1, 5:] = mark

    (padded,) = graphs.run("resampler", image_feature=features, pos_embed=positions, key_padding_mask=mask)
    (alone,) = graphs.run(
        "resampler", image_feature=features[1:, :5], pos_embed=positions[:5, 1:], key_padding_mask=mask[1:, :5]
    )

    torch.testing.assert_close(padded[1:], alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["resampler.proj", "resampler.attn.in_proj_bias", "vpm.post_layernorm.bias"])
def test_a_missing_tensor_is_named(folder, name):
    rewrite_tensors(folder, drop=name.__eq__)

    with pytest.raises(VlmfarmError, match=f"lacks tensors: {name}"):
        open_family(folder).load_torch_model()


@pytest.mark.parametrize("name", ["resampler.pos_embed", "resampler.attn.q_proj.bias"])
def test_an_unused_tensor_is_named(folder, name):
    rewrite_tensors(folder, add=[name])

    with pytest.raises(VlmfarmError, match=f"does not use: {name}"):
        open_family(folder).load_torch_model()


def test_the_last_layer_is_left_out_when_the_config_says_so(folder):
    rewrite_config(folder, drop_vision_last_layer=True)
    rewrite_tensors(folder, drop=lambda name: name.startswith("vpm.encoder.layers.1."))

    assert len(open_family(folder).load_torch_model().module.vpm.encoder.layers) == 1


def test_a_plain_qwen_tokenizer_is_refused(folder):
    for path in checkpoint("nanollava").glob("tokenizer*"):
        shutil.copyfile(path, folder / path.name)

    with pytest.raises(VlmfarmError, match="it has no <unk>"):
        open_family(folder).prompter.encode(Sample(["?"]))


def test_the_published_sizes_load(folder, monkeypatch):
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 151666}
    vision = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    vision |= {"image_size": 980, "patch_size": 14}
    rewrite_config(folder, **text, num_attention_heads=28, num_key_value_heads=4, query_num=64, vision_config=vision)
    family = open_family(folder)
    monkeypatch.setattr(torch_model, "read_tensors", lambda _: hollow(tensor_shapes(family.configs.settings)))

    model = family.load_torch_model().module

    assert (len(model.vpm.encoder.layers), model.resampler.heads) == (27, 28)
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_099_175_152


@pytest.mark.parametrize("version", ["2.5", 9.5])
def test_other_versions_are_refused_from_the_config(folder, version):
    rewrite_config(folder, version=version)

    with pytest.raises(VlmfarmError, match=f"version '?{version}") as refusal:
        open_family(folder)

    assert refusal.value.code == ErrorCode.UNSUPPORTED_MODEL
