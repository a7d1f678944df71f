"""What is known of a family from config.json alone, before any model library is loaded."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

# The fetch stage adds these two files to a checkpoint's folder.
LINKED_CONFIG = "linked_config.json"
"""The config.json of the model that `FamilySpec.linked_config` names."""
PIXEL_LIMIT = "pixel_limit.json"
"""The job's `max_pixels`, or null. A bundle has no such file, since its processor holds the limit."""

WITH_REAL_FILES = "a stand-in, and published files"

RawConfig = dict[str, Any]
"""A config.json that nothing has checked yet."""


class PictureSize(NamedTuple):
    """What a usual picture becomes, as it is served."""

    patches: int
    """For the vision tower."""
    tokens: int
    """For the language model."""


def text_settings(config: RawConfig) -> RawConfig:
    """The language model's part, which in older layouts is the whole config."""
    return text if isinstance(text := config.get("text_config", config.get("llm_config")), dict) else config


def size_setting(config: object, name: str, default: int) -> int:
    """The default stands in for anything that is not a plausible size."""
    size = config.get(name) if isinstance(config, dict) else None
    return size if isinstance(size, int) and 0 < size < 2**24 else default


def one_view(config: RawConfig) -> PictureSize:
    """One square view, with a token for each patch."""
    vision = config.get("vision_config")
    patches = min(64, size_setting(vision, "image_size", 336) // size_setting(vision, "patch_size", 14)) ** 2
    return PictureSize(patches, patches)


def native_resolution(config: RawConfig) -> PictureSize:
    """The picture at its own size, here a megapixel, with neighbouring patches merged."""
    return PictureSize(5000, 5000 // size_setting(config.get("vision_config"), "spatial_merge_size", 2) ** 2)


def _leave_files(folder: Path) -> None:
    pass


@dataclass(frozen=True)
class FamilySpec:
    model_type: str
    title: str
    module: str
    class_name: str
    """The subclass of `Family` in `module`."""
    served_by_genai: bool = True
    tested_on: str = "a stand-in"
    any_decoder: bool = False
    """Whether the config chooses the language model, in a part of its own."""
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Config keys that tell other models of this type apart, with the values that the family runs."""
    usual_picture: Callable[[RawConfig], PictureSize] = one_view
    """For the cost model."""
    default_sizes: Mapping[str, int] = field(default_factory=dict)
    """Of the language model, where published configs leave them out and they are not Llama-7B's."""
    other_tables: Callable[[RawConfig], int] = lambda text: 0
    """The weights in token tables besides the embeddings."""
    has_processor_files: bool = True
    fix_files: Callable[[Path], None] = _leave_files
    """Rewrites, in a copy of a checkpoint's small files, what older libraries saved in a form that no longer loads."""
    linked_config: Callable[[RawConfig], str | None] = lambda config: None
    """Names another model whose config.json describes the vision tower, where this config does not."""
