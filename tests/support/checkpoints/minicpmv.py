"""After openbmb/MiniCPM-V-2_6: up to nine slices and an overview, here of 112 pixels and 8 tokens each."""

import json

from tests.support.checkpoints import layouts
from tests.support.checkpoints.layouts import affine, under
from tests.support.checkpoints.parts import write_json, write_weights
from tests.support.checkpoints.vocabulary import write_byte_level

QUERIES = 8
RESOLUTION = 112
PAIRS = [
    f"<{end}{name}>" for name in ("image", "ref", "box", "quad", "point", "slice", "image_id") for end in ("", "/")
]
TEMPLATE = (
    "{% for m in messages %}{% if loop.first and m['role'] != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' }}{% endif %}"
    "{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def build_4(out_dir, sizes):
    """Its language model is a Llama."""
    build(out_dir, sizes, version=4.0)


def build(out_dir, sizes, version=2.6):
    ids = write_byte_level(
        out_dir,
        ["<unk>", *layouts.CHATML_TOKENS, *PAIRS],
        "Qwen2Tokenizer",
        chat_template=TEMPLATE,
        auto_map={"AutoTokenizer": ["tokenization_minicpmv_fast.MiniCPMVTokenizerFast", None]},
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        unk_token="<unk>",
    )
    settings = json.loads((out_dir / "tokenizer_config.json").read_bytes())
    write_json(out_dir / "tokenizer_config.json", settings | {"tokenizer_class": "MiniCPMVTokenizerFast"})
    config = sizes.text_config(len(ids)) | {
        "architectures": ["MiniCPMV"],
        "auto_map": {
            "AutoConfig": "configuration_minicpm.MiniCPMVConfig",
            "AutoModel": "modeling_minicpmv.MiniCPMV",
            "AutoModelForCausalLM": "modeling_minicpmv.MiniCPMV",
        },
        "model_type": "minicpmv",
        "version": version,
        "batch_vision_input": True,
        "bos_token_id": ids["<|endoftext|>"],
        "drop_vision_last_layer": False,
        "eos_token_id": ids["<|im_end|>"],
        "image_size": RESOLUTION,
        "max_window_layers": 28,
        "patch_size": 14,
        "query_num": QUERIES,
        "rope_theta": 1e6,
        "slice_config": {"max_slice_nums": 9, "patch_size": 14, "model_type": "minicpmv"},
        "slice_mode": True,
        "sliding_window": 131072,
        "use_image_id": True,
        "use_sliding_window": False,
        "vision_batch_size": 16,
        "vision_config": {
            "model_type": "siglip",
            "hidden_size": 64,
            "image_size": 280,
            "intermediate_size": 128,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "patch_size": 14,
        },
    }
    write_json(out_dir / "config.json", config)
    ends = [ids["<|im_end|>"], ids["<|endoftext|>"]]
    write_json(out_dir / "generation_config.json", {"bos_token_id": ids["<|endoftext|>"], "eos_token_id": ends})
    write_json(
        out_dir / "preprocessor_config.json",
        {
            "auto_map": {
                "AutoImageProcessor": "image_processing_minicpmv.MiniCPMVImageProcessor",
                "AutoProcessor": "processing_minicpmv.MiniCPMVProcessor",
            },
            "image_processor_type": "MiniCPMVImageProcessor",
            "processor_class": "MiniCPMVProcessor",
            "version": 2.6,
            "im_end": "</image>",
            "im_id_end": "</image_id>",
            "im_id_start": "<image_id>",
            "im_start": "<image>",
            "image_feature_size": QUERIES,
            "max_slice_nums": 9,
            "norm_mean": [0.5] * 3,
            "norm_std": [0.5] * 3,
            "patch_size": 14,
            "scale_resolution": RESOLUTION,
            "slice_end": "</slice>",
            "slice_mode": True,
            "slice_start": "<slice>",
            "unk": "<unk>",
            "use_image_id": True,
        },
    )
    shapes = tensor_shapes(config)
    unused = [name for name in shapes if version > 2.6 and name.startswith("llm") and name.endswith("bias")]
    write_weights(out_dir, {name: shape for name, shape in shapes.items() if name not in unused}, sizes)
    layouts.write_code_that_must_not_run(
        out_dir,
        "configuration_minicpm",
        "image_processing_minicpmv",
        "modeling_minicpmv",
        "processing_minicpmv",
        "tokenization_minicpmv_fast",
    )


def tensor_shapes(config):
    width, vision = config["hidden_size"], config["vision_config"]
    resampler = {
        "query": (config["query_num"], width),
        "proj": (width, width),
        "kv_proj.weight": (width, vision["hidden_size"]),
        **under("attn", layouts.multihead_attention(width)),
    }
    resampler |= affine("ln_q", width) | affine("ln_kv", width) | affine("ln_post", width)
    return under("llm", layouts.qwen2(config)) | under("vpm", layouts.siglip(vision)) | under("resampler", resampler)
