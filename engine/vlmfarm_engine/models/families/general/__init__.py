"""The other types that transformers has and optimum-intel exports with one vision graph."""

from vlmfarm_engine.models.families.base.spec import FamilySpec

SPECS = tuple(
    FamilySpec(model_type, title, f"{__name__}.family", "GeneralFamily", served_by_genai=False)
    for model_type, title in (("got_ocr2", "GOT-OCR 2"), ("muse_glimmer", "Muse Glimmer"))
)
