"""The config of a vision tower that a checkpoint names and does not describe."""

import posixpath
from functools import partial
from typing import Any

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.models.families import find_spec
from vlmfarm_engine.system.pinned_files import PinnedFiles
from vlmfarm_storage.sources import FileSource, open_source
from vlmfarm_storage.sources.model_files import invalid_model, read_json
from vlmfarm_storage.sources.roots import Roots


def read_linked_config(model: FileSource, roots: Roots, files: PinnedFiles) -> dict[str, Any] | None:
    """The checkpoint may name a folder of its own, or else only what the job itself could have named."""
    config = _read(model, "config.json", files)
    if (spec := find_spec(config)) is None or (name := spec.linked_config(config)) is None:
        return None
    if (inside := posixpath.normpath(f"{name}/config.json")) in model.paths:
        return _read(model, inside, files)
    try:
        return _read(open_source(name, roots), "config.json", files)
    except VlmfarmError as error:
        advice = "Its config can also stand in the model's config.json, as `vision_config`."
        raise VlmfarmError(error.code, f"Cannot get the vision tower's config. {error} {advice}") from error


def _read(source: FileSource, path: str, files: PinnedFiles) -> dict[str, Any]:
    if path not in source.paths:
        raise invalid_model(source, path, "is missing")
    return read_json(source, path, partial(files.read, source))
