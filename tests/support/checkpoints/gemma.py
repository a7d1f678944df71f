"""After google/gemma-3-4b-it, gemma-4-E2B-it and gemma-4-26B-A4B-it."""

from dataclasses import replace

from tests.support.checkpoints.parts import write_json, write_model
from tests.support.checkpoints.vocabulary import write_gemma

WINDOW = 80
OLD_NAMES = [
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.vision_tower\.", "vision_tower.vision_model."),
    (r"^model\.", ""),
]
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def _template(start, end, picture):
    return (
        "{{ bos_token }}{% for m in messages %}" + start + "{{ 'model' if m['role'] == 'assistant' else m['role'] }}\n"
        "{% if m['content'] is string %}{{ m['content'] | trim }}{% else %}{% for c in m['content'] %}"
        "{% if c['type'] == 'image' %}"
        + picture
        + "{% else %}{{ c['text'] | trim }}{% endif %}{% endfor %}{% endif %}"
        + end
        + "\n{% endfor %}{% if add_generation_prompt %}"
        + start
        + "model\n{% endif %}"
    )


def _write_text_files(out_dir, sizes, turn, markers, picture, **settings):
    """Gives every token's id, and the keys of the language model."""
    ids = write_gemma(out_dir, [*turn, *markers.values()], **markers, **settings)
    (out_dir / "chat_template.jinja").write_text(_template(*turn, picture))
    write_json(out_dir / "generation_config.json", {"bos_token_id": 2, "eos_token_id": [1, ids[turn[1]]]})
    return ids, sizes.text_config(len(ids)) | {"head_dim": sizes.hidden // sizes.heads, "sliding_window": WINDOW}


def build_3(out_dir, sizes):
    markers = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    turn = "<start_of_turn>", "<end_of_turn>"
    ids, text = _write_text_files(out_dir, sizes, turn, markers, markers["boi_token"], add_bos_token=True)
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2, "size": {"height": 168, "width": 168}}
    write_json(out_dir / "preprocessor_config.json", images | {"image_processor_type": "Gemma3ImageProcessor"})
    write_json(out_dir / "processor_config.json", {"image_seq_length": 36, "processor_class": "Gemma3Processor"})
    text |= {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    }
    vision = {"model_type": "siglip_vision_model", "image_size": 168, "patch_size": 14, "vision_use_head": False}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "mm_tokens_per_image": 36}
    config |= {f"{role}_index": ids[token] for role, token in markers.items()}
    write_model(
        out_dir,
        config | {"text_config": text, "vision_config": TOWER | vision},
        replace(sizes, norms_add_one=True),
        OLD_NAMES,
    )


def build_4(out_dir, sizes):
    """Its last two layers read the keys and values of the first two."""
    text = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 128}
    unused = {"model.language_model.layers.3.self_attn.k_proj.weight": (8, 8)}
    _build_4(out_dir, sizes, text | {"layer_types": ["sliding_attention", "full_attention"] * 2}, unused)


def build_4_moe(out_dir, sizes):
    text = {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    }
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
    _build_4(out_dir, sizes, text | experts)


def _build_4(out_dir, sizes, own_text, unused=()):
    markers = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    markers |= {
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "video_token": "<|video|>",
    }
    ids, text = _write_text_files(out_dir, sizes, ("<|turn>", "<turn|>"), markers, markers["image_token"])
    pixels = {"max_soft_tokens": 70, "patch_size": 8, "pooling_kernel_size": 2}
    parts = {
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "image_seq_length": 70, **pixels},
        "video_processor": {"video_processor_type": "Gemma4VideoProcessor", **pixels},
    }
    write_json(
        out_dir / "processor_config.json", parts | {"image_seq_length": 70, "processor_class": "Gemma4Processor"}
    )
    text |= {"model_type": "gemma4_text", "global_head_dim": 64, "final_logit_softcapping": 30.0}
    text |= {"vocab_size_per_layer_input": text["vocab_size"], **own_text}
    vision = {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 32, "use_clipped_linears": True}
    vision |= {"patch_size": 8, "pooling_kernel_size": 2, "position_embedding_size": 160}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "audio_config": None}
    config |= {f"{role}_id": ids[token] for role, token in markers.items()} | {"vision_soft_tokens_per_image": 70}
    write_model(out_dir, config | {"text_config": text, "vision_config": TOWER | vision}, sizes, unused=unused)
