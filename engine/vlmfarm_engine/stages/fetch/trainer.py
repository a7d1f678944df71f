"""A trainer's checkpoint often has only weights and a config. The rest comes from the base model that it names."""

import re
from functools import partial

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.stages.fetch.overrides import Origins, fill_missing, lacking
from vlmfarm_storage.sources import FileSource, open_source
from vlmfarm_storage.sources.fine_tunes import Reader
from vlmfarm_storage.sources.model_files import read_json, small_files
from vlmfarm_storage.sources.roots import Roots

# Where transformers' Trainer and ms-swift record the model that training started from.
_BASE_KEYS = (("config.json", "_name_or_path"), ("args.json", "model"), ("tokenizer_config.json", "name_or_path"))
_CARD_BASE = re.compile(r"""\A---\n(?:(?!---\n).*\n)*?base_model:\s*(?:-\s+)?["']?([^\s"']+)""")


def complete_checkpoint(
    origins: Origins, source: FileSource, needs_processor: bool, roots: Roots, read: Reader
) -> Origins:
    """A missing chat template alone is no fault, since the family has a default one."""
    if not lacking(origins, needs_processor, read):
        return origins
    why = "It names no base model to take that from."
    if name := _named_base(source, read):
        try:
            base = open_source(name, roots)
            origins = fill_missing(origins, dict.fromkeys(small_files(base), base), read)
            why = f"Nor has {name}, which it names as its base."
        except VlmfarmError as error:
            if error.code == ErrorCode.STORAGE_UNAVAILABLE:
                raise
            why = f"It names {name} as its base, which cannot be read: {error}"
    if missing := [part for part in lacking(origins, needs_processor, read) if part != "chat template"]:
        raise VlmfarmError(
            ErrorCode.INVALID_MODEL,
            f"{source.name} has no {' and no '.join(missing)}. {why} Give the model that it was trained from as "
            "`processor` (--processor).",
        )
    return origins


def _named_base(source: FileSource, read: Reader) -> str | None:
    for path, key in _BASE_KEYS:
        if (
            path in source.paths
            and isinstance(name := read_json(source, path, partial(read, source)).get(key), str)
            and name
        ):
            return name
    card = (
        read(source, "README.md").decode(errors="replace").replace("\r\n", "\n") if "README.md" in source.paths else ""
    )
    return found[1] if (found := _CARD_BASE.match(card[:20_000])) else None
