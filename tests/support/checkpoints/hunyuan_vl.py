"""After tencent/HunyuanOCR: its first release with the flat config, and a save by transformers with three axes."""

from tests.support.checkpoints import layouts
from tests.support.checkpoints.layouts import affine, under
from tests.support.checkpoints.parts import CLIP_MEAN, CLIP_STD, write_json, write_weights
from tests.support.checkpoints.vocabulary import write_byte_level

HEAD_WIDTH = 64  # as in the real model, the heads together are wider than the model


def token(name):
    return f"<\uff5chy_{name}\uff5c>".replace(" ", "\u2581")


BEGIN, USER, ASSISTANT, PAD = token("begin of sentence"), token("User"), token("Assistant"), token(" pad ")
END, START, STOP, IMAGE, NEWLINE = (token(f"place holder no {number}") for number in (2, 100, 101, 102, 103))
VISION = {
    "add_patchemb_bias": True,
    "cat_extra_token": 1,
    "hidden_act": "gelu",
    "hidden_size": 64,
    "intermediate_size": 128,
    "interpolate_mode": "bilinear",
    "max_image_size": 160,
    "num_attention_heads": 2,
    "num_channels": 3,
    "num_hidden_layers": 2,
    "patch_size": 16,
    "rms_norm_eps": 1e-5,
    "spatial_merge_size": 2,
}


def build(out_dir, sizes):
    """The tokenizer does not name the image tokens, and the template has no tokens around a picture."""
    ids = _write_processor(out_dir, chat_template=_template(IMAGE))
    rope = {"type": "xdrope", "alpha": 1000.0, "beta_fast": 32, "beta_slow": 1, "factor": 1.0, "mscale": 1.0}
    text = _text_config(sizes, ids) | {
        "attention_head_dim": HEAD_WIDTH,
        "pad_id": ids[PAD],
        "pad_token_id": -1,
        "rope_scaling": rope | {"xdrope_section": [8, 8, 8, 8]},
        "rope_theta": 10000.0,
    }
    images = {"image_start_token_id": ids[START], "image_end_token_id": ids[STOP]}
    _write_model(out_dir, sizes, ids, text, text | images | {"image_newline_token_id": ids[NEWLINE]})


def build_nested(out_dir, sizes):
    roles = {"image_token": IMAGE, "image_start_token": START, "image_end_token": STOP}
    ids = _write_processor(out_dir, extra_special_tokens=roles)
    (out_dir / "chat_template.jinja").write_text(_template(START + IMAGE + STOP), encoding="utf-8")
    rope = {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0, "rope_theta": 10000.0, "mrope_section": [12, 12, 8]}
    text = _text_config(sizes, ids) | {
        "model_type": "hunyuan_vl_text",
        "pad_token_id": ids[PAD],
        "rope_parameters": rope,
    }
    images = {"im_start_id": ids[START], "im_end_id": ids[STOP], "im_newline_id": ids[NEWLINE]}
    _write_model(out_dir, sizes, ids, text, images | {"text_config": text, "tie_word_embeddings": sizes.tied})


def tensor_shapes(text, vision):
    width, mlp, patch = vision["hidden_size"], vision["intermediate_size"], vision["patch_size"]
    layer = affine("input_layernorm", width) | affine("post_attention_layernorm", width)
    layer |= affine("mlp.dense_h_to_4h", mlp, width) | affine("mlp.dense_4h_to_h", width, mlp)
    for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
        layer |= affine(f"self_attn.{name}", width, width)
    tower = affine("embeddings.patch_embedding", width, 3, patch, patch)
    tower["embeddings.position_embedding.weight"] = ((vision["max_image_size"] // patch) ** 2 + 1, width)
    for index in range(vision["num_hidden_layers"]):
        tower |= under(f"layers.{index}", layer)
    merger = affine("proj.0", 2 * width, width, 2, 2) | affine("proj.2", 4 * width, 2 * width, 1, 1)
    merger |= affine("mlp", text["hidden_size"], 4 * width)
    merger |= {"before_rms.weight": (width,), "image_newline": (4 * width,)}
    merger |= dict.fromkeys(("after_rms.weight", "image_begin", "image_end", "image_sep"), (text["hidden_size"],))
    norms = dict.fromkeys(("query_layernorm.weight", "key_layernorm.weight"), (text["head_dim"],))
    return layouts.decoder(text, norms) | under("vit", tower | under("perceive", merger))


def _template(picture):
    """A role's token ends its turn."""
    return (
        BEGIN + "{% for m in messages %}{% if m['content'] is string %}{{ m['content'] }}{% else %}"
        "{% for c in m['content'] %}{% if c['type'] == 'image' %}" + picture + "{% else %}{{ c['text'] }}{% endif %}"
        "{% endfor %}{% endif %}{% if m['role'] == 'user' %}"
        + USER
        + "{% else %}"
        + ASSISTANT
        + "{% endif %}{% endfor %}"
    )


def _text_config(sizes, ids):
    return sizes.text_config(len(ids)) | {
        "attention_bias": False,
        "bos_token_id": ids[BEGIN],
        "eod_token_id": ids[END],
        "eos_token_id": ids[END],
        "head_dim": HEAD_WIDTH,
        "hidden_act": "silu",
        "use_qk_norm": True,
    }


def _write_processor(out_dir, **settings):
    write_json(
        out_dir / "preprocessor_config.json",
        {
            "image_processor_type": "HunYuanVLImageProcessor",
            "processor_class": "HunYuanVLProcessor",
            "image_mean": CLIP_MEAN,
            "image_std": CLIP_STD,
            "max_pixels": 320 * 320,
            "merge_size": 2,
            "min_pixels": 64 * 64,
            "patch_size": 16,
            "resample": 1,
            "temporal_patch_size": 1,
        },
    )
    special = [BEGIN, PAD, USER, ASSISTANT, END, START, STOP, IMAGE, NEWLINE]
    named = {"bos_token": BEGIN, "eos_token": ASSISTANT, "pad_token": PAD}
    return write_byte_level(out_dir, special, "PreTrainedTokenizerFast", **named, **settings)


def _write_model(out_dir, sizes, ids, text, config):
    config = config | {
        "architectures": ["HunYuanVLForConditionalGeneration"],
        "model_type": "hunyuan_vl",
        "image_token_id": ids[IMAGE],
        "vision_config": VISION | {"out_hidden_size": sizes.hidden},
    }
    write_json(out_dir / "config.json", config)
    write_json(
        out_dir / "generation_config.json", {"eos_token_id": [ids[ASSISTANT], ids[END]], "pad_token_id": ids[PAD]}
    )
    write_weights(out_dir, tensor_shapes(text, VISION), sizes)
