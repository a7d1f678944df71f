"""The names, types and shapes of a checkpoint's tensors, read without downloading their values."""

import json
from collections.abc import Mapping

from vlmfarm_storage.sources import FileSource

Headers = dict[str, tuple[str, list[int]]]
"""Each tensor's type, as safetensors names it, and its shape."""

_FIRST_BYTES, _MOST_BYTES = 2**18, 2**26


def read_headers(files: Mapping[str, FileSource]) -> Headers | None:
    """None for pickles and exports, which have no header, and for a damaged file, which is reported once fetched."""
    headers: Headers = {}
    for path, source in files.items():
        if not path.endswith(".safetensors"):
            return None
        start = source.read_start(path, _FIRST_BYTES)
        if (end := 8 + int.from_bytes(start[:8], "little")) > _MOST_BYTES:
            return None
        try:
            entries = json.loads((start if end <= len(start) else source.read_start(path, end))[8:end])
            entries.pop("__metadata__", None)
            headers |= {name: (str(entry["dtype"]), list(map(int, entry["shape"]))) for name, entry in entries.items()}
        except ValueError, KeyError, TypeError, AttributeError:
            return None
    return headers
