"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import json
from pathlib import Path

from vlmfarm_engine.models.families.base.spec import WITH_REAL_FILES, FamilySpec, native_resolution


def _fix_image_processor(folder: Path) -> None:
    """The first Qwen2.5-VL releases, and their fine-tunes, name a class and size keys that transformers dropped."""
    if not (file := folder / "preprocessor_config.json").is_file():
        return
    settings = json.loads(file.read_bytes())
    if str(settings.get("image_processor_type")).startswith("Qwen2_5_VLImageProcessor"):
        settings["image_processor_type"] = "Qwen2VLImageProcessor"
    if isinstance(size := settings.get("size"), dict) and size.keys() == {"min_pixels", "max_pixels"}:
        settings["size"] = {"shortest_edge": size["min_pixels"], "longest_edge": size["max_pixels"]}
    file.write_text(json.dumps(settings))


SPECS = tuple(
    FamilySpec(
        model_type,
        title,
        f"{__name__}.{module}",
        name,
        usual_picture=native_resolution,
        fix_files=_fix_image_processor,
        tested_on=WITH_REAL_FILES if model_type == "qwen3_5" else "a stand-in",
    )
    for model_type, title, module, name in (
        ("qwen2_vl", "Qwen2-VL", "family", "Qwen2Vl"),
        ("qwen2_5_vl", "Qwen2.5-VL", "family", "Qwen25Vl"),
        ("qwen3_vl", "Qwen3-VL", "qwen3", "Qwen3Vl"),
        ("qwen3_5", "Qwen3.5", "qwen3_5", "Qwen35"),
        ("qwen3_5_moe", "Qwen3.5 MoE", "qwen3_5", "Qwen35Moe"),
    )
)
