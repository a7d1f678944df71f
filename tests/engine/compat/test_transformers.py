import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AttentionInterface,
    AutoModelForImageTextToText,
    LlamaConfig,
    LlamaTokenizer,
    TokenizersBackend,
)
from transformers.models.llama.modeling_llama import LlamaAttention
from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

from tests.support.checkpoints import checkpoint
from vlmfarm_engine.compat.transformers import (
    forget_remote_class,
    pack_grid_views,
    save_tokenizer,
    with_attention,
    with_current_names,
    with_forwards,
)

CONFIG = LlamaConfig(hidden_size=8, num_attention_heads=2)
HIDDEN, NO_ROTATION = torch.ones(1, 3, 8), (torch.ones(1, 3, 4), torch.zeros(1, 3, 4))


def test_a_single_module_takes_the_attention_function_that_its_config_names():
    AttentionInterface.register(
        "sevens", lambda _, query, *__, **___: (torch.full_like(query, 7).transpose(1, 2), None)
    )
    attention = with_forwards(LlamaAttention(with_attention(CONFIG, "sevens"), 0), {"o_proj": lambda _, mixed: mixed})

    assert attention.forward(HIDDEN, NO_ROTATION, None)[0].eq(7).all()
    assert CONFIG._attn_implementation is None


def test_a_copy_of_a_module_calls_our_projections_and_the_original_does_not():
    original, called = LlamaAttention(with_attention(CONFIG, "sdpa"), 0), []
    names = ["q_proj", "k_proj", "v_proj", "o_proj"]
    copy = with_forwards(original, {name: lambda _, x, name=name: called.append(name) or x for name in names})

    for attention in (copy, original):
        attention.forward(HIDDEN, NO_ROTATION, None)

    assert called == names


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_old_tensor_names_become_those_that_from_pretrained_gives(name):
    stored = load_file(checkpoint(name) / "model.safetensors")
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(name), dtype="auto")
    assert stored.keys() != model.state_dict().keys()
    torch.testing.assert_close(with_current_names(model, stored), dict(model.state_dict()), check_dtype=False)


def test_grid_views_are_packed_as_the_model_packs_them():
    model = AutoModelForImageTextToText.from_pretrained(checkpoint("llava_next"), dtype=torch.float32).model
    config, sizes = model.config, torch.tensor([[50, 100]])
    count = image_size_to_num_patches(sizes[0], config.image_grid_pinpoints, config.vision_config.image_size)
    views = [
        torch.randn(
            count, (config.vision_config.image_size // config.vision_config.patch_size) ** 2, len(model.image_newline)
        )
    ]
    expected, _ = model.pack_image_features(views, sizes, config.vision_feature_select_strategy, model.image_newline)
    torch.testing.assert_close(pack_grid_views(config, views, sizes, model.image_newline), list(expected))


def saved_config(tokenizer, folder, save=lambda tokenizer, folder: tokenizer.save_pretrained(folder)):
    save(tokenizer, folder)
    return json.loads((folder / "tokenizer_config.json").read_bytes())


def test_a_checkpoints_own_tokenizer_class_is_saved_unless_it_is_forgotten(tmp_path):
    tokenizer = TokenizersBackend.from_pretrained(checkpoint("smolvlm"), auto_map={"AutoTokenizer": ["own.Own", None]})
    assert "auto_map" in saved_config(tokenizer, tmp_path)
    forget_remote_class(tokenizer)
    assert "auto_map" not in saved_config(tokenizer, tmp_path)


def test_legacy_is_lost_unless_we_save_it(tmp_path):
    tokenizer = LlamaTokenizer.from_pretrained(checkpoint("llava"), legacy=True)
    assert "legacy" not in saved_config(tokenizer, tmp_path)
    assert saved_config(tokenizer, tmp_path, save_tokenizer)["legacy"] is True
