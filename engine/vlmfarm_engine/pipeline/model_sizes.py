"""The sizes that decide what a model costs, read from its config.json."""

from dataclasses import dataclass
from typing import Self

from vlmfarm_engine.models.families import find_spec
from vlmfarm_engine.models.families.base.spec import PictureSize, RawConfig, one_view, size_setting, text_settings

# Configs leave out what equals the library's defaults, which are Llama-7B's.
_DEFAULT_SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000, "num_hidden_layers": 32}


@dataclass(frozen=True)
class ModelSizes:
    """No part is larger than the whole, so a config that is wrong cannot keep its job from the engine's clear error."""

    width: int
    mlp_width: int
    stored_bytes: int
    parameters: int
    layer_weights: int
    """Of one decoder layer."""
    decoder_weights: int
    """Of all decoder layers."""
    head_weights: int
    vision_weights: int
    cached_values: int
    """What one token adds to the KV cache."""
    picture: PictureSize

    @classmethod
    def of(cls, config: RawConfig, stored_bytes: int) -> Self:
        spec = find_spec(config)
        text = {**(spec.default_sizes if spec else {}), **text_settings(config)}
        width, mlp, vocabulary, depth = (size_setting(text, name, default) for name, default in _DEFAULT_SIZES.items())
        heads = size_setting(text, "num_attention_heads", 32)
        head_size, key_heads = (
            size_setting(text, "head_dim", width // heads),
            size_setting(text, "num_key_value_heads", heads),
        )
        parameters = stored_bytes // (4 if (config.get("dtype") or config.get("torch_dtype")) == "float32" else 2)
        experts = size_setting(text, "num_experts", 0) * size_setting(text, "moe_intermediate_size", 0)
        if experts:
            mlp = size_setting(text, "intermediate_size", size_setting(text, "shared_expert_intermediate_size", width))
        layer = 2 * width * head_size * (heads + key_heads) + 3 * width * (mlp + experts)
        layer, decoder, head = (min(part, parameters) for part in (layer, depth * layer, width * vocabulary))
        tables = (1 if config.get("tie_word_embeddings") else 2) * head + (spec.other_tables(text) if spec else 0)
        vision = max(0, parameters - decoder - tables)
        picture = spec.usual_picture(config) if spec else one_view(config)
        return cls(
            width,
            mlp,
            stored_bytes,
            parameters,
            layer,
            decoder,
            head,
            vision,
            2 * depth * key_heads * head_size,
            picture,
        )
