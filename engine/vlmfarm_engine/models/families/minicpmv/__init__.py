"""MiniCPM-V 2.6, 4.0 and 4.5."""

from vlmfarm_engine.models.families.base.spec import WITH_REAL_FILES, FamilySpec, PictureSize, RawConfig, size_setting

LANGUAGE_TYPES = {"2.6": "qwen2", "4.0": "llama", "4.5": "qwen3"}
"""By the config's `version`."""


def _slices(config: RawConfig) -> PictureSize:
    """An overview and about six slices of 1,000 patches, each resampled to a few tokens."""
    return PictureSize(7000, 7 * min(256, size_setting(config, "query_num", 64)))


SPECS = (
    FamilySpec(
        "minicpmv",
        "MiniCPM-V",
        f"{__name__}.family",
        "MiniCpmV",
        tested_on=WITH_REAL_FILES,
        variants={"version": tuple(LANGUAGE_TYPES)},
        usual_picture=_slices,
    ),
)
