"""The places that the operator lets jobs read."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import TEAM_FOLDER

Roots = Sequence[str] | None
"""Folders and s3:// prefixes, less those that start with `!`. None allows whatever the process can read."""
_EXCEPT = "!"


def roots_of_team(roots: Sequence[str], team: str) -> list[str]:
    """Without a team, a root that ends in the team's folder stands for the folders of all teams."""
    shared = [root.rstrip("/").removesuffix(TEAM_FOLDER) for root in roots if TEAM_FOLDER in root]
    plain = [root for root in roots if TEAM_FOLDER not in root]
    return [*plain, *(root + team for root in shared)]


def except_for(roots: Sequence[str], places: Iterable[str]) -> list[str]:
    return [*roots, *(_EXCEPT + (url2pathname(urlsplit(p).path) if p.startswith("file:") else p) for p in places)]


def real_path(path: str | Path) -> Path:
    """Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))


def allows_path(roots: Roots, path: Path) -> bool:
    if roots is None:
        return True
    real = real_path(path)
    return _allows(roots, lambda root: "://" not in root and real.is_relative_to(real_path(root)))


def allows_prefix(roots: Roots, url: str) -> bool:
    return roots is None or _allows(
        roots,
        lambda root: root.startswith("s3://") and root != "s3://" and f"{url}/".startswith(root.rstrip("/") + "/"),
    )


def _allows(roots: Sequence[str], holds: Callable[[str], bool]) -> bool:
    holding = [root for root in roots if root and holds(root.removeprefix(_EXCEPT))]
    return bool(holding) and not any(root.startswith(_EXCEPT) for root in holding)


def outside_roots(what: str) -> VlmfarmError:
    return VlmfarmError(
        ErrorCode.SOURCE_NOT_ALLOWED,
        f"{what} is outside the places that jobs may read. The operator lists them in VLMFARM_SOURCE_ROOTS.",
    )
