"""InternVL 2.5, 3 and 3.5."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, PictureSize, RawConfig, one_view


def _tiles_and_overview(config: RawConfig) -> PictureSize:
    patches = 13 * one_view(config).patches
    return PictureSize(patches, patches // 4)


SPECS = (
    FamilySpec(
        "internvl_chat",
        "InternVL",
        f"{__name__}.family",
        "InternVl",
        tested_on="a stand-in, and a published template",
        any_decoder=True,
        variants={"ps_version": ("v2",), "select_layer": ("-1",), "use_thumbnail": ("True",)},
        usual_picture=_tiles_and_overview,
        has_processor_files=False,
    ),
)
