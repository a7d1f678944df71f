"""Reads InternVL's own config and tensors as transformers' version of the model."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import InternVLConfig

from vlmfarm_engine.models.families.base.assembled import without
from vlmfarm_engine.models.families.base.configs import Configs
from vlmfarm_engine.models.families.base.torch_model import TorchModel
from vlmfarm_engine.system.errors import wrap_errors

_NAMES = {
    r"^language_model\.model\.": "model.language_model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^vision_model\.": "model.vision_tower.",
    r"\.class_embedding$": ".cls_token",
    r"\.patch_embedding\.": ".patch_embeddings.projection.",
    r"\.position_embedding$": ".position_embeddings",
    r"\.encoder\.layers\.": ".encoder.layer.",
    r"\.attn\.proj\.": ".attention.projection_layer.",
    r"\.attn\.": ".attention.",
    r"\.ls(\d)$": r".lambda_\1",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"^mlp1\.0\.": "model.multi_modal_projector.layer_norm.",
    r"^mlp1\.1\.": "model.multi_modal_projector.linear_1.",
    r"^mlp1\.3\.": "model.multi_modal_projector.linear_2.",
}
_VISION_KEYS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act layer_norm_eps patch_size"
)


class InternVlConfigs(Configs):
    @cached_property
    def model(self) -> Any:
        settings = self.settings
        with wrap_errors("Cannot use config.json"):
            vision, text = settings["vision_config"], without(settings["llm_config"], "auto_map")
            tower = {key: vision[key] for key in _VISION_KEYS.split() if key in vision} | {
                "image_size": settings.get("force_image_size") or vision["image_size"],
                "attention_bias": vision.get("qkv_bias", False),
                "use_qk_norm": vision.get("qk_normalization", True),
                "norm_type": vision.get("norm_type", "rms_norm"),
            }
            return InternVLConfig(
                vision_config=tower,
                text_config=text,
                downsample_ratio=settings.get("downsample_ratio", 0.5),
                tie_word_embeddings=bool(text.get("tie_word_embeddings")),
            )

    @property
    def tile_side(self) -> int:
        return int(self.vision.image_size[0])

    @property
    def tile_tokens(self) -> int:
        return int((self.tile_side // self.vision.patch_size[0] * self.model.downsample_ratio) ** 2)

    @property
    def most_tiles(self) -> int:
        return int(self.settings.get("max_dynamic_patch", 12)) if self.settings.get("dynamic_image_size", True) else 1


class InternVlTorchModel(TorchModel):
    def current_names(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renamed = {}
        for name, tensor in tensors.items():
            for pattern, replacement in _NAMES.items():
                name = re.sub(pattern, replacement, name)
            renamed[name] = tensor
        return renamed

    def adapt_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in [name for name in tensors if ".attention.qkv." in name]:
            for part, tensor in zip("qkv", tensors.pop(name).tensor_split(3), strict=True):
                tensors[name.replace(".qkv.", f".{part}_proj.")] = tensor
        return tensors
