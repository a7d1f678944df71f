"""HunYuan-VL."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, native_resolution

SPECS = (
    FamilySpec(
        "hunyuan_vl",
        "HunYuan-VL",
        f"{__name__}.family",
        "HunYuanVl",
        served_by_genai=False,
        usual_picture=native_resolution,
    ),
)
