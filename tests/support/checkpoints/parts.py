"""What the builders share: sizes, weights and files."""

import json
import re
from dataclasses import dataclass

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]


@dataclass(frozen=True)
class Sizes:
    hidden: int = 128
    mlp: int = 256
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    dtype: str = "bfloat16"
    tied: bool = False
    shards: int = 1
    pickled: bool = False
    seed: int = 0
    unlikely_tokens: tuple = ()
    norms_add_one: bool = False

    def text_config(self, vocabulary):
        return {
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": -(-vocabulary // 64) * 64,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": self.tied,
            "torch_dtype": self.dtype,
        }


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")


def write_model(out_dir, config, sizes, renames=(), unused=()):
    """config.json and the weights of a model of transformers. `renames` lead from its names to the checkpoint's."""
    write_json(out_dir / "config.json", config | {"tie_word_embeddings": sizes.tied, "torch_dtype": sizes.dtype})
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(out_dir))
    shapes = dict(unused)
    for name, tensor in model.state_dict().items():
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        shapes[name] = tensor.shape
    write_weights(out_dir, shapes, sizes)


def write_weights(out_dir, shapes, sizes):
    """Seeded tensors of these names and shapes. With tied embeddings, `lm_head.weight` is left out."""
    generator = torch.Generator().manual_seed(sizes.seed)
    tensors = {
        name: _draw(name, shape, sizes, generator).to(getattr(torch, sizes.dtype))
        for name, shape in shapes.items()
        if not (sizes.tied and name.endswith("lm_head.weight"))
    }
    head = next(name for name in tensors if name.endswith("embed_tokens.weight" if sizes.tied else "lm_head.weight"))
    tensors[head][list(sizes.unlikely_tokens)] /= 16
    stem, suffix, save = ("pytorch_model", "bin", torch.save) if sizes.pickled else ("model", "safetensors", _save)
    if sizes.shards == 1:
        save(tensors, out_dir / f"{stem}.{suffix}")
        return
    files = {name: f"{stem}-{i % sizes.shards + 1:05}-of-{sizes.shards:05}.{suffix}" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save({name: tensor for name, tensor in tensors.items() if files[name] == file}, out_dir / file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    write_json(out_dir / f"{stem}.{suffix}.index.json", {"metadata": {"total_size": total}, "weight_map": files})


def _save(tensors, path):
    save_file(tensors, path, metadata={"format": "pt"})


def _draw(name, shape, sizes, generator):
    """Scaled so that logits are peaked and follow the picture, and channels differ in size as a trained model's do."""
    noise = torch.randn(tuple(shape), generator=generator)
    if name.endswith(("put_min", "put_max")):
        return torch.tensor(4.0 if name.endswith("max") else -4.0)
    if name.endswith("A_log"):  # Slow forgetting. With one token's value alone, the norm after it magnifies any error.
        return noise - 5
    if name.endswith("scalar"):
        return torch.full(shape, 0.875)
    if name.endswith("bias"):
        return 0.1 * noise
    if len(shape) == 1:
        offset = int(sizes.norms_add_one and bool(re.search(r"language_model.*(?<!attn\.)norm\.weight", name)))
        return (0.5 * noise - 0.25).exp() - offset if name.endswith("weight") else noise
    if ".embed_tokens" in name:
        return noise * (2.5 / sizes.hidden**0.5 if sizes.tied else 0.5)
    if re.search("position_embedding|pos_embed", name):
        return 0.5 * noise
    gain = 2.5 if "lm_head" in name else 0.5 if re.search("down_proj|linear_attn.out", name) else 1.0
    return noise * gain / (shape[-1] if ".experts." in name else noise[0].numel()) ** 0.5
