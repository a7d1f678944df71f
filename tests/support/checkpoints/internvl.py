"""After OpenGVLab/InternVL3-1B, whose own code names the tensors."""

import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.parts import write_json, write_weights
from tests.support.checkpoints.vocabulary import write_byte_level
from vlmfarm_engine.models.chat_template import CHATML

SIDE, PATCH, WIDTH = 56, 14, TOWER["hidden_size"]


def build(out_dir, sizes):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<img>", "</img>", "<IMG_CONTEXT>"]
    named = {"bos_token": None, "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "unk_token": None}
    ids = write_byte_level(out_dir, special, "Qwen2Tokenizer", chat_template=CHATML, **named)
    text = sizes.text_config(len(ids)) | {"model_type": "qwen2", "eos_token_id": ids["<|im_end|>"]}
    vision = {"model_type": "intern_vit_6b", "image_size": SIDE, "patch_size": PATCH, "hidden_act": "gelu"}
    vision |= {"norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True, "layer_norm_eps": 1e-6}
    config = {
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "model_type": "internvl_chat",
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": SIDE,
        "max_dynamic_patch": 12,
        "ps_version": "v2",
        "select_layer": -1,
        "use_thumbnail": True,
    }
    write_json(out_dir / "config.json", config | {"llm_config": text, "vision_config": TOWER | vision})
    with torch.device("meta"):
        language = Qwen2ForCausalLM(Qwen2Config(**text))
    shapes = {f"language_model.{name}": tensor.shape for name, tensor in language.state_dict().items()}
    weights = {"mlp1.0": (4 * WIDTH,), "mlp1.1": (sizes.hidden, 4 * WIDTH), "mlp1.3": (sizes.hidden, sizes.hidden)}
    weights["vision_model.embeddings.patch_embedding"] = (WIDTH, 3, PATCH, PATCH)
    shapes["vision_model.embeddings.class_embedding"] = (1, 1, WIDTH)
    shapes["vision_model.embeddings.position_embedding"] = (1, (SIDE // PATCH) ** 2 + 1, WIDTH)
    parts = {"attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH), "norm1": (WIDTH,), "norm2": (WIDTH,)}
    parts |= {"mlp.fc1": (2 * WIDTH, WIDTH), "mlp.fc2": (WIDTH, 2 * WIDTH)}
    for layer in (f"vision_model.encoder.layers.{index}" for index in range(2)):
        weights |= {f"{layer}.{part}": shape for part, shape in parts.items()}
        shapes |= {f"{layer}.ls1": (WIDTH,), f"{layer}.ls2": (WIDTH,)}
    for name, shape in weights.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    write_weights(out_dir, shapes, sizes)
