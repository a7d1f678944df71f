"""The checkpoints that the benchmarks compress."""

import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_IMAGE_SIDE, _PATCH_SIDE = 336, 14
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def as_published(name: str, folder: Path) -> None:
    shutil.copytree(snapshot_download(name, ignore_patterns=["onnx/*"]), folder)


def with_one_tile(name: str, folder: Path) -> None:
    """The vision tower then takes little of the time, and the language model's compression shows."""
    as_published(name, folder)
    file = folder / "preprocessor_config.json"
    settings = json.loads(file.read_bytes())
    settings["do_image_splitting"] = False
    file.write_text(json.dumps(settings))


def at_7b_width(layers: int, folder: Path) -> None:
    """An untrained LLaVA with llava-1.5-7b's decoder layers and 576 image tokens, and a tiny vision tower."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(_SMOLVLM)
    tokenizer.chat_template = _TEMPLATE
    tower = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=_IMAGE_SIDE, patch_size=_PATCH_SIDE, **tower),
        text_config=transformers.LlamaConfig(
            num_hidden_layers=layers, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id
        ),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": _IMAGE_SIDE}, crop_size=_IMAGE_SIDE)
    layout = {"patch_size": _PATCH_SIDE, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(pictures, tokenizer, chat_template=_TEMPLATE, **layout)
    processor.save_pretrained(folder)
