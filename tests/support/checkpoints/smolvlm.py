"""After HuggingFaceTB/SmolVLM-256M-Instruct and SmolVLM2-256M-Video-Instruct: up to 17 tiles, here of 4 tokens."""

from tests.support.checkpoints.parts import write_json, write_model
from tests.support.checkpoints.vocabulary import write_byte_level

TILE = 64
END = "<end_of_utterance>"
SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    "<fake_token_around_image>",
    "<image>",
    END,
]
TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m['role'] | capitalize }}:{% for c in m['content'] %}"
    "{% if c['type'] == 'image' %}<image>{% else %}{{ c['text'] }}{% endif %}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


def build(out_dir, sizes, prefix="Idefics3"):
    processor = {"processor_class": f"{prefix}Processor"}
    named = {"bos_token": "<|im_start|>", "eos_token": END, "pad_token": "<|im_end|>", "unk_token": "<|endoftext|>"}
    ids = write_byte_level(out_dir, SPECIAL_TOKENS, "GPT2Tokenizer", **named, **processor)
    tokens = {f"{name}_id": ids[named[name]] for name in ("bos_token", "eos_token", "pad_token")}
    config = {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": prefix.lower(),
        "image_token_id": ids["<image>"],
        "pad_token_id": tokens["pad_token_id"],
        "scale_factor": 4,
        "text_config": sizes.text_config(len(ids)) | {"model_type": "llama", "rope_theta": 100000, **tokens},
        "vision_config": {
            "hidden_size": 64,
            "image_size": TILE,
            "intermediate_size": 128,
            "max_image_size": {"longest_edge": TILE},
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "patch_size": 8,
            "size": {"longest_edge": 4 * TILE},
        },
    }
    write_model(out_dir, config, sizes)
    write_json(out_dir / "generation_config.json", tokens)
    write_json(out_dir / "chat_template.json", {"chat_template": TEMPLATE})
    write_json(out_dir / "processor_config.json", {"image_seq_len": 4, **processor})
    write_json(
        out_dir / "preprocessor_config.json",
        {
            "do_convert_rgb": True,
            "do_image_splitting": True,
            "do_normalize": True,
            "do_pad": True,
            "do_rescale": True,
            "do_resize": True,
            "image_mean": [0.5] * 3,
            "image_processor_type": f"{prefix}ImageProcessor",
            "image_std": [0.5] * 3,
            "max_image_size": {"longest_edge": TILE},
            "resample": 1,
            "rescale_factor": 1 / 255,
            "size": {"longest_edge": 4 * TILE},
            **processor,
        },
    )


def build_second(out_dir, sizes):
    build(out_dir, sizes, prefix="SmolVLM")
