"""nanoLLaVA."""

from vlmfarm_engine.models.families.base.spec import FamilySpec, RawConfig


def linked_config(config: RawConfig) -> str | None:
    """The vision tower that the config only names, unless it is the published one, whose sizes are built in."""
    tower = config.get("mm_vision_tower")
    known = tower == "google/siglip-so400m-patch14-384" and config.get("mm_hidden_size", 1152) == 1152
    return tower if isinstance(tower, str) and not known and not config.get("vision_config") else None


SPECS = (
    FamilySpec(
        "llava-qwen2",
        "nanoLLaVA",
        f"{__name__}.family",
        "NanoLlava",
        variants={"mm_projector_type": ("mlp2x_gelu",), "image_aspect_ratio": ("pad", "square"), "use_s2": ("False",)},
        has_processor_files=False,
        linked_config=linked_config,
    ),
)
