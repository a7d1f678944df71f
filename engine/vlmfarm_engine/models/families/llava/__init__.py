"""LLaVA 1.5 and LLaVA-NeXT."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, PictureSize, RawConfig, one_view


def _overview_and_grid(config: RawConfig) -> PictureSize:
    patches = 4 * one_view(config).patches
    return PictureSize(patches, patches)


SPECS = (
    FamilySpec("llava", "LLaVA 1.5", f"{__name__}.family", "Llava", any_decoder=True),
    FamilySpec(
        "llava_next", "LLaVA-NeXT", f"{__name__}.next", "LlavaNext", any_decoder=True, usual_picture=_overview_and_grid
    ),
)
