"""Gemma 3 and Gemma 4."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, PictureSize, RawConfig, one_view, size_setting


def _pooled_view(config: RawConfig) -> PictureSize:
    return PictureSize(one_view(config).patches, size_setting(config, "mm_tokens_per_image", 256))


def _pooled_patches(config: RawConfig) -> PictureSize:
    tokens = size_setting(config, "vision_soft_tokens_per_image", 280)
    return PictureSize(tokens * size_setting(config.get("vision_config"), "pooling_kernel_size", 3) ** 2, tokens)


SPECS = (
    FamilySpec("gemma3", "Gemma 3", f"{__name__}.gemma3", "Gemma3", usual_picture=_pooled_view),
    FamilySpec("gemma4", "Gemma 4", f"{__name__}.gemma4", "Gemma4", usual_picture=_pooled_patches),
)
