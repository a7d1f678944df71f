"""The config of a vision tower that a checkpoint names and does not describe."""

import posixpath
from typing import Any

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.cache import Cache
from vlmfarm_engine.families import linked_config
from vlmfarm_engine.fetch.files import local_copy
from vlmfarm_storage.sources import Source, open_source
from vlmfarm_storage.sources.model_files import invalid_model, read_json
from vlmfarm_storage.sources.roots import Roots


def read_linked_config(model: Source, roots: Roots, cache: Cache) -> dict[str, Any] | None:
    """The checkpoint may name a folder of its own, or else only what the job itself could have named."""
    name = linked_config(_read(model, "config.json", cache))
    if name is None:
        return None
    if (inside := posixpath.normpath(f"{name}/config.json")) in model.paths:
        return _read(model, inside, cache)
    try:
        return _read(open_source(name, roots), "config.json", cache)
    except VlmfarmError as error:
        advice = "Its config can also stand in the model's config.json, as `vision_config`."
        raise VlmfarmError(error.code, f"Cannot get the vision tower's config. {error} {advice}") from error


def _read(source: Source, path: str, cache: Cache) -> dict[str, Any]:
    if path not in source.paths:
        raise invalid_model(source, path, "is missing")
    return read_json(source, path, lambda name: local_copy(source, name, cache).read_bytes())
