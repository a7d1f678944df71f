"""After microsoft/Phi-3.5-vision-instruct. GenAI insists on the real tower's width and patches."""

import torch
from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config, Phi3ForCausalLM

from tests.support.checkpoints.layouts import affine, under, write_code_that_must_not_run
from tests.support.checkpoints.parts import CLIP_MEAN, CLIP_STD, write_json, write_weights
from tests.support.checkpoints.vocabulary import write_llama

TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m['role'] + '|>\n' + m['content'] + '<|end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)
TOWER = {"hidden_size": 1024, "intermediate_size": 32, "num_attention_heads": 16, "num_hidden_layers": 1}


def build(out_dir, sizes):
    ids = write_llama(out_dir, ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"], chat_template=TEMPLATE)
    factors = [1 + index / 8 for index in range(sizes.hidden // sizes.heads // 2)]
    text = sizes.text_config(len(ids)) | {"eos_token_id": 2, "pad_token_id": 0, "sliding_window": 262144}
    rotation = {"type": "su", "short_factor": factors, "long_factor": [4 * factor for factor in factors]}
    text |= {"max_position_embeddings": 8192, "original_max_position_embeddings": 4096, "rope_scaling": rotation}
    config = {"architectures": ["Phi3VForCausalLM"], "model_type": "phi3_v", "vision_config": TOWER}
    config |= {"img_processor": {"image_dim_out": 1024, "name": "clip_vision_model", "num_img_tokens": 144}}
    write_json(out_dir / "config.json", text | config)
    write_json(out_dir / "generation_config.json", {"eos_token_id": [2, ids["<|end|>"]]})
    write_json(out_dir / "preprocessor_config.json", {"num_crops": 2, "image_mean": CLIP_MEAN, "image_std": CLIP_STD})
    with torch.device("meta"):
        models = (
            Phi3ForCausalLM(Phi3Config(**text | {"rope_scaling": None})),
            CLIPVisionModel(CLIPVisionConfig(image_size=336, patch_size=14, **TOWER)),
        )
    language, tower = ({name: tensor.shape for name, tensor in model.state_dict().items()} for model in models)
    vision = under("img_processor.vision_model", tower) | {"glb_GN": (1, 1, 4096), "sub_GN": (1, 1, 1, 4096)}
    vision |= affine("img_projection.0", sizes.hidden, 4096) | affine("img_projection.2", sizes.hidden, sizes.hidden)
    write_weights(out_dir, language | under("model.vision_embed_tokens", vision), sizes)
    write_code_that_must_not_run(out_dir, "modeling_phi3_v", "processing_phi3_v")
