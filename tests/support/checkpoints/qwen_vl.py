"""After Qwen/Qwen2-VL-7B-Instruct and Qwen2.5-VL-7B-Instruct, whose configs are flat, Qwen3-VL and Qwen3.5."""

from dataclasses import replace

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
    head_size = sizes.hidden // sizes.heads
    sections = [3 * head_size // 16, 5 * head_size // 32, 5 * head_size // 32]
    rotation = {"rope_scaling": {"mrope_interleaved": True, "mrope_section": sections, "rope_type": "default"}}
    _build_nested(out_dir, sizes, "qwen3_vl", "Qwen3VL", rotation, deepstack=[0, 1][: sizes.layers])


def build_3_5(out_dir, sizes, model_type="qwen3_5", prefix="Qwen3_5", **more):
    rotation = {"mrope_interleaved": True, "mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5, "rope_theta": 1e6}
    text = {
        "layer_types": ["linear_attention"] * (sizes.layers - 1) + ["full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": rotation | {"rope_type": "default"},
    }
    sizes = replace(sizes, norms_add_one=True)
    _build_nested(out_dir, sizes, model_type, prefix, text | more, deepstack=[], unused={"mtp.fc.weight": (8, 8)})


def build_3_5_moe(out_dir, sizes):
    widths = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    build_3_5(out_dir, sizes, "qwen3_5_moe", "Qwen3_5Moe", num_experts=4, num_experts_per_tok=2, **widths)


def _build_nested(out_dir, sizes, model_type, prefix, own_text, deepstack, unused=()):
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
    text |= {"model_type": f"{model_type}_text", "attention_bias": False, "head_dim": sizes.hidden // sizes.heads}
    vision = {
        "model_type": model_type,
        "deepstack_visual_indexes": deepstack,
        "hidden_act": "gelu_pytorch_tanh",
        "hidden_size": 64,
        "in_channels": 3,
        "intermediate_size": 128,
        "num_position_embeddings": 36,
        "out_hidden_size": sizes.hidden,
        "patch_size": 16,
    }
    config = {"architectures": [f"{prefix}ForConditionalGeneration"], "model_type": model_type, **markers}
    write_model(
        out_dir, config | {"text_config": text | own_text, "vision_config": VISION | vision}, sizes, unused=unused
    )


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
