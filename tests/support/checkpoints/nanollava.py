"""After qnguyen3/nanoLLaVA. The tower keeps its 384 pixels, which GenAI takes for granted."""

from tests.support.checkpoints import layouts
from tests.support.checkpoints.layouts import affine, under
from tests.support.checkpoints.parts import write_json, write_weights
from tests.support.checkpoints.vocabulary import write_byte_level

TOWER = "model.vision_tower.vision_tower.vision_model"
VISION = {
    "model_type": "siglip_vision_model",
    "hidden_size": 64,
    "image_size": 384,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "patch_size": 56,  # as 14 does, it leaves some pixels over
}
TEMPLATE = (
    "{% for m in messages %}{% if loop.first and m['role'] != 'system' %}"
    "{{ '<|im_start|>system\nAnswer the questions.<|im_end|>' }}{% endif %}"
    "{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def build(out_dir, sizes):
    named = {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": None}
    ids = write_byte_level(out_dir, layouts.CHATML_TOKENS, "Qwen2Tokenizer", chat_template=TEMPLATE, **named)
    tokens = {"bos_token_id": ids["<|im_end|>"], "eos_token_id": ids["<|im_end|>"]}
    config = sizes.text_config(len(ids)) | {
        "architectures": ["BunnyQwenForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_llava_qwen2.LlavaQwen2Config",
            "AutoModelForCausalLM": "modeling_llava_qwen2.LlavaQwen2ForCausalLM",
        },
        "model_type": "llava-qwen2",
        "image_aspect_ratio": "pad",
        "max_window_layers": 21,
        "mm_hidden_size": VISION["hidden_size"],
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_tower": "google/siglip-so400m-patch14-384",
        "rope_theta": 1e6,
        "sliding_window": 4096,
        "tokenizer_model_max_length": 4096,
        "tokenizer_padding_side": "right",
        "use_cache": False,
        "use_mm_proj": True,
        "use_sliding_window": False,
        "vision_config": VISION,
        **tokens,
    }
    write_json(out_dir / "config.json", config)
    write_json(out_dir / "generation_config.json", tokens)
    write_weights(out_dir, tensor_shapes(config, VISION), sizes)
    layouts.write_code_that_must_not_run(out_dir, "configuration_llava_qwen2", "modeling_llava_qwen2")


def tensor_shapes(config, vision):
    width, mlp, text = vision["hidden_size"], vision["intermediate_size"], config["hidden_size"]
    head = {"probe": (1, 1, width), **under("attention", layouts.multihead_attention(width))}
    head |= affine("layernorm", width) | affine("mlp.fc1", mlp, width) | affine("mlp.fc2", width, mlp)
    projector = affine("model.mm_projector.0", text, width) | affine("model.mm_projector.2", text, text)
    return layouts.qwen2(config) | under(TOWER, layouts.siglip(vision) | under("head", head)) | projector
