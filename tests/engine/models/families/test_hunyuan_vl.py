import shutil

import pytest
import torch
from transformers import AutoProcessor, HunYuanVLForConditionalGeneration

from tests.support.checkpoints import checkpoint, float_export
from tests.support.checkpoints.hunyuan_vl import VISION, tensor_shapes
from tests.support.oracles import Blotches, embed, hollow, rewrite_config, stock_model
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.models.families.base import torch_model
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.graphs.compiled import EXACT
from vlmfarm_engine.models.runtimes.graph_model import GraphModel
from vlmfarm_engine.pipeline.ask import ask
from vlmfarm_engine.samples.sample import Sample

FORMS = {"hunyuan_vl": 4, "hunyuan_vl_nested": 3}
SAMPLE = Sample([Blotches(300, 100), "Compare", Blotches(70, 200), "these two pictures"])


@pytest.mark.parametrize("name", FORMS)
def test_the_graphs_decode_as_transformers_generates(name):
    stock = stock_model(name)
    inputs = open_family(checkpoint(name)).prompter.encode(SAMPLE)
    output = stock.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
    model = GraphModel(open_family(float_export(name)), EXACT)

    prompt = model.embed(SAMPLE)
    (logits,) = model.logits([prompt], [output.sequences[0, len(prompt) :].tolist()])

    positions, _ = stock.model.get_rope_index(
        inputs["input_ids"], inputs["mm_token_type_ids"], inputs["image_grid_thw"]
    )
    assert len(prompt.positions) == FORMS[name]
    assert torch.equal(prompt.positions, positions[:, 0])
    torch.testing.assert_close(logits, torch.cat(output.logits), atol=1e-3, rtol=0)


def test_ask_answers_as_transformers_does(tmp_path):
    family, picture = open_family(checkpoint("hunyuan_vl")), Blotches(130, 250)
    picture.open().save(tmp_path / "page.png")
    stock = stock_model("hunyuan_vl")
    tokens = stock.generate(**family.prompter.encode(Sample([picture, "Read the text"])), max_new_tokens=3)[0, -3:]

    answer = ask(float_export("hunyuan_vl"), "Read the text", [tmp_path / "page.png"], max_new_tokens=3).answer

    assert answer
    assert answer == family.prompter.tokenizer.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize("size", [(64, 64), (160, 160), (320, 320), (1600, 32), (32, 1600)])
def test_the_vision_graph_takes_grids_smaller_and_larger_than_its_position_table(size):
    sample = Sample([Blotches(*size), "?"])

    prompt = GraphModel(open_family(float_export("hunyuan_vl")), EXACT).embed(sample)

    assert prompt.is_image.sum() == size[1] // 32 * (size[0] // 32 + 1) + 2
    torch.testing.assert_close(prompt.embeds, embed(checkpoint("hunyuan_vl"), sample).embeds, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", FORMS)
def test_both_releases_give_the_inputs_of_the_stock_processor(name):
    parts = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p.open()}
        for p in SAMPLE.content
    ]
    system = [{"role": "system", "content": [{"type": "text", "text": ""}]}] * (name == "hunyuan_vl")  # as Tencent does
    expected = AutoProcessor.from_pretrained(checkpoint("hunyuan_vl_nested")).apply_chat_template(
        [*system, {"role": "user", "content": parts}], tokenize=True, return_dict=True, return_tensors="pt"
    )

    inputs = open_family(checkpoint(name)).prompter.encode(SAMPLE)

    torch.testing.assert_close(inputs, dict(expected))


def test_the_published_sizes_load(tmp_path, monkeypatch):
    folder = shutil.copytree(checkpoint("hunyuan_vl"), tmp_path / "model")
    text = {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "vocab_size": 120818}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
    text["rope_scaling"] = {"type": "xdrope", "alpha": 1000.0, "factor": 1.0, "xdrope_section": [16] * 4}
    vision = VISION | {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "max_image_size": 2048}
    rewrite_config(folder, **text, vision_config=vision | {"num_attention_heads": 16})
    shapes = tensor_shapes(text, vision)
    monkeypatch.setattr(torch_model, "read_tensors", lambda _: hollow(shapes))

    tower = open_family(folder).load_torch_model().module.model.vision_tower

    assert len(shapes) == 714  # as the published checkpoint has
    assert tower.config._attn_implementation == "sdpa", "eager attention takes 17 GB for a page of 2048 pixels"


def test_only_tencents_own_layout_gets_tencents_interpolation():
    for name, differs in (("hunyuan_vl", True), ("hunyuan_vl_nested", False)):
        stock = HunYuanVLForConditionalGeneration.from_pretrained(checkpoint(name), dtype=torch.float32)
        ours = open_family(checkpoint(name)).load_torch_model().module.float()
        tables = (
            own.model.vision_tower.embeddings.interpolate_pos_encoding(torch.zeros(1), 4, 6) for own in (stock, ours)
        )
        assert torch.allclose(*tables) != differs


def test_a_config_without_sections_is_refused(tmp_path):
    folder = shutil.copytree(checkpoint("hunyuan_vl"), tmp_path / "model")
    rewrite_config(folder, rope_scaling=None)

    with pytest.raises(VlmfarmError, match="xdrope_section"):
        embed(folder, SAMPLE)
