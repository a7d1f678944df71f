"""A job's `metadata`: any JSON of the user's, within limits."""

import json
from typing import Annotated

from pydantic import AfterValidator, JsonValue

MAX_METADATA_BYTES = 16 * 1024
MAX_METADATA_DEPTH = 16


def _depth(value: JsonValue) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _within_limits(metadata: dict[str, JsonValue]) -> dict[str, JsonValue]:
    compact = json.dumps(metadata, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    if len(compact.encode()) > MAX_METADATA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_METADATA_BYTES} bytes")
    if _depth(metadata) > MAX_METADATA_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_METADATA_DEPTH} levels")
    return metadata


Metadata = Annotated[dict[str, JsonValue], AfterValidator(_within_limits)]
