"""Idefics3, SmolVLM and SmolVLM2."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, PictureSize, RawConfig, one_view, size_setting


def _tiles_and_overview(config: RawConfig) -> PictureSize:
    """A photo or a page is usually 12 tiles and an overview. Pixel shuffle then merges their patches."""
    patches = 13 * one_view(config).patches
    return PictureSize(patches, patches // size_setting(config, "scale_factor", 2) ** 2)


SPECS = tuple(
    FamilySpec(
        model_type,
        title,
        f"{__name__}.family",
        "SmolVlm",
        any_decoder=True,
        served_by_genai=False,
        tested_on="real weights",
        usual_picture=_tiles_and_overview,
    )
    for model_type, title in (("idefics3", "Idefics3 and SmolVLM"), ("smolvlm", "SmolVLM2"))
)
