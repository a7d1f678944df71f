"""Mistral Small 3 and Ministral 3."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, native_resolution

SPECS = (
    FamilySpec(
        "mistral3",
        "Mistral 3",
        f"{__name__}.family",
        "Mistral3",
        served_by_genai=False,
        usual_picture=native_resolution,
    ),
)
