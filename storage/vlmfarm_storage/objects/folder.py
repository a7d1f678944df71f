"""An object store in a folder."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError, is_disk_full
from vlmfarm_storage.objects.base import CHUNK_SIZE, ObjectStore, StoredObject

_UNFINISHED = ".unfinished"


@contextmanager
def disk_errors(place: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        if is_disk_full(error):
            raise VlmfarmError(ErrorCode.DISK_FULL, f"The disk that holds {place} is full.") from error
        raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot use {place}: {error.strerror}.") from error


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yields a path to write, which then takes the place of `target` and survives a power cut."""
    unfinished = target.with_name(f".{uuid.uuid4().hex}{_UNFINISHED}")
    with disk_errors(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield unfinished
            _sync(unfinished)
            unfinished.replace(target)
            _sync(target.parent)
        finally:
            unfinished.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FolderStore(ObjectStore):
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()

    def uri(self, prefix: str = "") -> str:
        return self._path(prefix).as_uri().rstrip("/") + "/"

    def put_file(self, key: str, source: Path, proceed: Callable[[], None] = lambda: None) -> None:
        proceed()
        with _replacing(self._path(key)) as unfinished, source.open("rb") as reader, unfinished.open("wb") as writer:
            while chunk := reader.read(CHUNK_SIZE):
                proceed()
                writer.write(chunk)

    def put_bytes(self, key: str, content: bytes) -> None:
        with _replacing(self._path(key)) as unfinished:
            unfinished.write_bytes(content)

    def get_file(self, key: str, target: Path) -> None:
        with _replacing(target) as unfinished:
            shutil.copyfile(self._path(key), unfinished)

    def stream(self, key: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        remaining = (self.size(key) if stop is None else stop) - start
        with disk_errors(self.root), self._path(key).open("rb") as file:
            file.seek(start)
            while remaining > 0 and (chunk := file.read(min(CHUNK_SIZE, remaining))):
                remaining -= len(chunk)
                yield chunk

    def size(self, key: str) -> int:
        with disk_errors(self.root):
            return self._path(key).stat().st_size

    def list(self, prefix: str = "") -> Iterator[StoredObject]:
        with disk_errors(self.root):
            for path in sorted(self._path(prefix).rglob("*")):
                if path.suffix != _UNFINISHED and path.is_file():
                    status = path.stat()
                    yield StoredObject(path.relative_to(self.root).as_posix(), status.st_size, str(status.st_mtime_ns))

    def delete(self, key: str) -> None:
        with disk_errors(self.root):
            self._path(key).unlink(missing_ok=True)

    def delete_prefix(self, prefix: str) -> None:
        folder = self._path(prefix)
        with disk_errors(self.root):
            while folder.exists():
                with suppress(FileNotFoundError):  # someone else is removing it too
                    shutil.rmtree(folder)

    def abort_uploads(self, prefix: str) -> None:
        with disk_errors(self.root):
            for path in self._path(prefix).rglob(f"*{_UNFINISHED}"):
                path.unlink(missing_ok=True)

    def check(self) -> None:
        with disk_errors(self.root):
            self.root.mkdir(parents=True, exist_ok=True)

    def _path(self, key: str) -> Path:
        if key.startswith("/") or ".." in key.split("/"):
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"The key {key!r} leads out of the store.")
        return self.root / key
