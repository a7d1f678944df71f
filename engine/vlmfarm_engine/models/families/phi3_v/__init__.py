"""Phi-3-vision and Phi-3.5-vision."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, PictureSize

SPECS = (
    FamilySpec(
        "phi3_v",
        "Phi-3-vision",
        f"{__name__}.family",
        "Phi3Vision",
        served_by_genai=False,  # It swaps the rows and columns of the grid of crops.
        usual_picture=lambda config: PictureSize(5 * 576, 757),  # four crops and an overview
    ),
)
