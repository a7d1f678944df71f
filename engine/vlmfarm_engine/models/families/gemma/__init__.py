"""Gemma 3 and Gemma 4."""

import math

from vlmfarm_engine.models.families.base.spec import (
    WITH_REAL_FILES,
    FamilySpec,
    PictureSize,
    RawConfig,
    one_view,
    size_setting,
)


def _pooled_view(config: RawConfig) -> PictureSize:
    return PictureSize(one_view(config).patches, size_setting(config, "mm_tokens_per_image", 256))


def _pooled_patches(config: RawConfig) -> PictureSize:
    tokens = size_setting(config, "vision_soft_tokens_per_image", 280)
    return PictureSize(tokens * size_setting(config.get("vision_config"), "pooling_kernel_size", 3) ** 2, tokens)


def _layer_table(text: RawConfig) -> int:
    sizes = ("vocab_size_per_layer_input", "num_hidden_layers", "hidden_size_per_layer_input")
    return math.prod(size_setting(text, name, 0) for name in sizes)


_SIZES = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}

SPECS = (
    FamilySpec(
        "gemma3",
        "Gemma 3",
        f"{__name__}.gemma3",
        "Gemma3",
        tested_on=WITH_REAL_FILES,
        usual_picture=_pooled_view,
        default_sizes=_SIZES,
    ),
    FamilySpec(
        "gemma4",
        "Gemma 4",
        f"{__name__}.gemma4",
        "Gemma4",
        tested_on=WITH_REAL_FILES,
        usual_picture=_pooled_patches,
        other_tables=_layer_table,
    ),
)
