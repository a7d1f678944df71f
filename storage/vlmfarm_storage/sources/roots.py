"""The places that the operator lets jobs read."""

import os
from collections.abc import Sequence
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError

Roots = Sequence[str] | None
"""Folders and s3:// prefixes. None allows whatever the process can read."""


def real_path(path: str | Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def allows_path(roots: Roots, path: Path) -> bool:
    if roots is None:
        return True
    real = real_path(path)
    return any(real.is_relative_to(real_path(root)) for root in roots if root and "://" not in root)


def allows_prefix(roots: Roots, url: str) -> bool:
    return roots is None or any(
        f"{url}/".startswith(root.rstrip("/") + "/") for root in roots if root.startswith("s3://") and root[5:]
    )


def outside_roots(what: str) -> VlmfarmError:
    return VlmfarmError(
        ErrorCode.SOURCE_NOT_ALLOWED,
        f"{what} is outside the places that jobs may read. The operator lists them in VLMFARM_SOURCE_ROOTS.",
    )
