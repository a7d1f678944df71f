"""After Qwen/Qwen2-VL-7B-Instruct and Qwen2.5-VL-7B-Instruct, whose configs are flat, and Qwen3-VL-8B-Instruct."""

from tests.support.checkpoints.parts import CLIP_MEAN, CLIP_STD, write_json, write_model
from tests.support.checkpoints.vocabulary import write_byte_level

MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_pad|>", *MARKERS.values()]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% if m['content'] is string %}{{ m['content'] }}{% else %}"
    "{% for c in m['content'] %}{% if c['type'] == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ c['text'] }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FLAT_NAMES = [(r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model.")]
VISION = {"depth": 2, "num_heads": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}


def build_2(out_dir, sizes):
    vision = {"embed_dim": 64, "mlp_ratio": 2, "hidden_size": sizes.hidden}
    _build_flat(out_dir, sizes, "qwen2_vl", "Qwen2VL", vision)


def build_2_5(out_dir, sizes):
    vision = {
        "hidden_act": "silu",
        "hidden_size": 64,
        "intermediate_size": 108,
        "out_hidden_size": sizes.hidden,
        "window_size": 112,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    }
    _build_flat(out_dir, sizes, "qwen2_5_vl", "Qwen2_5_VL", vision)


def build_3(out_dir, sizes):
    images = {
        "size": {"shortest_edge": 4 * 32**2, "longest_edge": 64 * 32**2},
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    markers, text = _write_processor(
        out_dir, sizes, "Qwen3VL", images | {"image_processor_type": "Qwen2VLImageProcessorFast"}
    )
    write_json(
        out_dir / "video_preprocessor_config.json",
        images | {"temporal_patch_size": 2, "merge_size": 2, "video_processor_type": "Qwen3VLVideoProcessor"},
    )
    head_size = sizes.hidden // sizes.heads
    sections = [3 * head_size // 16, 5 * head_size // 32, 5 * head_size // 32]
    text |= {
        "model_type": "qwen3_vl_text",
        "attention_bias": False,
        "head_dim": head_size,
        "rope_scaling": {"mrope_interleaved": True, "mrope_section": sections, "rope_type": "default"},
    }
    vision = {
        "model_type": "qwen3_vl",
        "deepstack_visual_indexes": [0, 1][: sizes.layers],
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 64,
        "in_channels": 3,
        "intermediate_size": 128,
        "num_position_embeddings": 36,
        "out_hidden_size": sizes.hidden,
        "patch_size": 16,
    }
    config = {"architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl", **markers}
    write_model(out_dir, config | {"text_config": text, "vision_config": VISION | vision}, sizes)


def _build_flat(out_dir, sizes, model_type, prefix, vision):
    images = {
        "min_pixels": 4 * 28**2,
        "max_pixels": 64 * 28**2,
        "patch_size": 14,
        "image_mean": CLIP_MEAN,
        "image_std": CLIP_STD,
        "image_processor_type": "Qwen2VLImageProcessor",
    }
    markers, text = _write_processor(out_dir, sizes, prefix, images)
    head_size = sizes.hidden // sizes.heads
    config = {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": model_type,
        "rope_scaling": {"type": "mrope", "mrope_section": [head_size // 8, *[3 * head_size // 16] * 2]},
        "max_window_layers": sizes.layers,
        "sliding_window": 32768,
        "use_sliding_window": False,
        "vision_config": VISION | vision | {"in_chans": 3, "patch_size": 14, "spatial_patch_size": 14},
    }
    write_model(out_dir, config | markers | text, sizes, FLAT_NAMES)


def _write_processor(out_dir, sizes, prefix, images):
    """Gives the config's ids of markers, and the keys of the language model."""
    named = {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": None}
    ids = write_byte_level(out_dir, SPECIAL_TOKENS, "Qwen2Tokenizer", chat_template=TEMPLATE, **named)
    start, end = ids["<|endoftext|>"], ids["<|im_end|>"]
    write_json(out_dir / "chat_template.json", {"chat_template": TEMPLATE})
    write_json(
        out_dir / "generation_config.json",
        {"bos_token_id": start, "pad_token_id": start, "eos_token_id": [end, start], "do_sample": True, "top_k": 1},
    )
    write_json(
        out_dir / "preprocessor_config.json",
        images | {"temporal_patch_size": 2, "merge_size": 2, "processor_class": f"{prefix}Processor"},
    )
    text = sizes.text_config(len(ids)) | {"bos_token_id": start, "eos_token_id": end, "rope_theta": 1e6}
    return {key: ids[token] for key, token in MARKERS.items()}, text
