"""After llava-hf/llava-1.5-7b-hf and llava-hf/llava-v1.6-mistral-7b-hf."""

from tests.support.checkpoints.parts import CLIP_MEAN, CLIP_STD, write_json, write_model
from tests.support.checkpoints.vocabulary import write_llama

SIDE = 56
RENAMES = [
    (r"^model\.language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
    (r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
    (r"^model\.", ""),
]
# Like the real templates, these put the pictures first and take no plain string.
TURN = (
    "{% for c in m['content'] | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}{% endfor %}"
    "{% for c in m['content'] | selectattr('type', 'equalto', 'text') %}{{ c['text'] }}{% endfor %}"
)
VICUNA = (
    "{% for m in messages %}{{ m['role'] | upper }}: " + TURN + " {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
MISTRAL = "{% for m in messages %}[INST] " + TURN + " [/INST]{% endfor %}"


def build(out_dir, sizes):
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    _build(
        out_dir, sizes, config, {"model_type": "llama"}, "Llava", {"image_processor_type": "CLIPImageProcessor"}, VICUNA
    )


def build_phi3(out_dir, sizes):
    """Its projections are fused, and its attention has a window."""
    config = {"architectures": ["LlavaForConditionalGeneration"], "model_type": "llava"}
    text = {"model_type": "phi3", "sliding_window": 80, "pad_token_id": 0, "eos_token_id": 2}
    _build(out_dir, sizes, config, text, "Llava", {"image_processor_type": "CLIPImageProcessor"}, VICUNA)


def build_next(out_dir, sizes):
    grids = {"image_grid_pinpoints": [[SIDE * h, SIDE * w] for h, w in [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]]}
    config = {
        "architectures": ["LlavaNextForConditionalGeneration"],
        "model_type": "llava_next",
        "use_image_newline_parameter": True,
        **grids,
    }
    text = {"model_type": "mistral", "rope_theta": 1e6, "sliding_window": None}
    images = {"image_processor_type": "LlavaNextImageProcessor", "aspect_ratio_setting": "anyres", "do_pad": True}
    _build(out_dir, sizes, config, text, "LlavaNext", images | grids, MISTRAL)


def _build(out_dir, sizes, config, text, prefix, images, template):
    processor = {"processor_class": f"{prefix}Processor"}
    ids = write_llama(
        out_dir, ["<image>", "<pad>"], pad_token="<pad>", extra_special_tokens={"image_token": "<image>"}, **processor
    )
    config |= {
        "ignore_index": -100,
        "image_token_index": ids["<image>"],
        "pad_token_id": ids["<pad>"],
        "projector_hidden_act": "gelu",
        "text_config": sizes.text_config(len(ids)) | text,
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 64,
            "image_size": SIDE,
            "intermediate_size": 128,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "patch_size": 14,
            "projection_dim": 64,
        },
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
    }
    write_model(out_dir, config, sizes, RENAMES)
    write_json(out_dir / "generation_config.json", {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": ids["<pad>"]})
    write_json(out_dir / "chat_template.json", {"chat_template": template})
    write_json(
        out_dir / "processor_config.json",
        {
            "image_token": "<image>",
            "num_additional_image_tokens": 1,
            "patch_size": 14,
            "vision_feature_select_strategy": "default",
            **processor,
        },
    )
    write_json(
        out_dir / "preprocessor_config.json",
        {
            "crop_size": {"height": SIDE, "width": SIDE},
            "do_center_crop": True,
            "do_convert_rgb": True,
            "do_normalize": True,
            "do_rescale": True,
            "do_resize": True,
            "image_mean": CLIP_MEAN,
            "image_std": CLIP_STD,
            "resample": 3,
            "rescale_factor": 1 / 255,
            "size": {"shortest_edge": SIDE},
            **images,
            **processor,
        },
    )
