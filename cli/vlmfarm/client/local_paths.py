"""What a job names on this machine. The farm has another working folder, and may not see this disk at all."""

import copy
import itertools
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, NAMED_DATASETS

_CHUNK_SIZE = 2**20


def resolve_local_paths(body: dict[str, Any], base: Path, send_set: Callable[[Path], str]) -> dict[str, Any]:
    """A checked body with its local paths made absolute, and `send_set`'s answer in place of each local sample set."""
    body = copy.deepcopy(body)
    for field in ("model", "processor", "tokenizer"):
        if path := _local(body.get(field), base):
            body[field] = str(path)
    for section in (body.get("quantization", {}), body.get("quality", {})):
        if section.get("dataset") not in NAMED_DATASETS and (path := _local(section.get("dataset"), base)):
            section["dataset"] = send_set(path)
    return body


def _local(text: str | None, base: Path) -> Path | None:
    if not text:
        return None
    path = base / os.path.expanduser(text)  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if os.path.exists(path):  # noqa: PTH110 - Path.exists raises where this user may not look, but the farm may
        return Path(os.path.abspath(path))  # noqa: PTH100 - links stay: the farm's disk may have other ones
    if text.startswith((".", "~")):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"{path} does not exist.")
    return None


@contextmanager
def open_as_archive(path: Path) -> Iterator[tuple[Iterable[bytes], int]]:
    """The chunks and size of a file, or of a folder as a tar. The same files always give the same bytes."""
    if not path.exists():
        raise VlmfarmError(ErrorCode.INVALID_DATASET, f"{path} does not exist.")
    files = list(itertools.islice(_files(path, frozenset()), MAX_ARCHIVE_FILES + 1)) if path.is_dir() else [path]
    if len(files) > MAX_ARCHIVE_FILES or sum(file.stat().st_size for file in files) > MAX_ARCHIVE_BYTES:
        raise VlmfarmError(
            ErrorCode.INVALID_DATASET,
            f"{path} is past the limit of {MAX_ARCHIVE_BYTES // 2**30} GiB and {MAX_ARCHIVE_FILES:,} files for an "
            "upload. Send a part of it, or put it under the farm's source roots and use --no-upload.",
        )
    with tempfile.TemporaryFile() if path.is_dir() else path.open("rb") as archive:
        if path.is_dir():
            _pack(path, files, archive)
        yield _Chunks(archive), archive.seek(0, os.SEEK_END)


class _Chunks:
    """Starts from the top each time, so that a request can be repeated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(_CHUNK_SIZE), b"")


def _pack(folder: Path, files: list[Path], archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in files:
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                tar.addfile(entry, content)


def _files(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Follows links, but not in circles. Hidden files (.git, .env) stay on this machine."""
    if (real := folder.resolve()) in ancestors:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files(path, ancestors | {real})
        elif path.is_file():
            yield path
