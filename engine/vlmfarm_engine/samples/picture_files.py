"""Finds the file that a row's picture path means. The client uses it too, so it needs no picture library."""

import hashlib
import os
import posixpath
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from vlmfarm_engine.samples.columns import PICTURE_SUFFIXES, refusal
from vlmfarm_storage.sources import FileSource
from vlmfarm_storage.sources.roots import Roots, allows_path


def packed_name(name: str) -> str:
    """Where an upload keeps a picture that its table names from outside the uploaded folder."""
    return f"named-pictures/{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:32]}"


class PictureFiles:
    """`roots` are where an absolute path may lead. A relative path never leads out of the set."""

    def __init__(self, source: FileSource, roots: Roots) -> None:
        self._source, self._roots = source, roots

    def all(self) -> list[str]:
        return sorted((path for path in self._source.paths if path.lower().endswith(PICTURE_SUFFIXES)), key=_spelling)

    def find(self, place: str, table: str, name: str) -> str | Path:
        """A path within the source, or a file outside it."""
        written = unquote(urlsplit(name).path) if name.startswith("file:///") else name.strip()
        if "://" in written:
            raise refusal(place, f"the picture {name!r:.200} is an address. Nothing is downloaded: put it in the set")
        if self._may_read(file := Path(written)):
            return file
        if packed_name(name) in self._source.paths:
            return packed_name(name)
        folder = posixpath.dirname(table)
        for start in (folder, posixpath.join(folder, "images"), posixpath.dirname(folder)):
            path = posixpath.normpath(posixpath.join(start, written.replace("\\", "/")))
            matches = [path] if path in self._source.paths else self._by_spelling.get(_spelling(path), [])
            if len(matches) > 1:
                raise refusal(place, f"the picture {name!r} is ambiguous: there are {' and '.join(sorted(matches))}")
            if matches:
                return matches[0]
        rule = "A path is relative to the table and within the set, or absolute and in a place that the job may read"
        raise refusal(place, f"the picture {name!r:.200} is missing. {rule}")

    def _may_read(self, file: Path) -> bool:
        """Only pictures, so that a table from elsewhere cannot make a client upload any other file."""
        is_picture = file.is_absolute() and file.name.lower().endswith(PICTURE_SUFFIXES) and "\0" not in str(file)
        return is_picture and allows_path(self._roots, file) and os.path.isfile(file)  # noqa: PTH113

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._source.paths:
            paths[_spelling(path)].append(path)
        return paths


def _spelling(path: str) -> str:
    """Windows and macOS ignore case, and macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFKC", path).casefold()
