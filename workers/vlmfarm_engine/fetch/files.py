"""Single files of a source: their identity, and a copy on this machine."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vlmfarm_engine.cache import Cache, content_key
from vlmfarm_storage.sources import Source
from vlmfarm_storage.sources.folder import FolderSource

# A small file can be rewritten within one tick of the file system's clock, and costs nothing to read again.
_ALWAYS_HASHED_BYTES = 2**20


def file_digest(source: Source, path: str, cache: Cache) -> str:
    """Changes when the content does. Nothing is downloaded, and a large local file is read only once."""
    file = source.file(path)
    if not isinstance(source, FolderSource):
        return f"{file.version}-{file.size}"
    local = source.local_path(path)
    if file.size <= _ALWAYS_HASHED_BYTES:
        return _sha256(local)

    def remember(folder: Path) -> None:
        (folder / "sha256").write_text(_sha256(local))

    return (cache.entry("hashes", content_key(str(local), file.size, file.version), remember) / "sha256").read_text()


def local_copy(source: Source, path: str, cache: Cache, on_bytes: Callable[[int], None] | None = None) -> Path:
    """`on_bytes` hears how much has arrived, from another thread."""
    if local := source.local_path(path):
        return local

    def download(folder: Path) -> None:
        with _watching(folder, on_bytes):
            source.download(path, folder / "file")

    return cache.entry("downloads", content_key(source.name, path, file_digest(source, path, cache)), download) / "file"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _watching(folder: Path, on_bytes: Callable[[int], None] | None) -> Iterator[None]:
    """Measures the folder, which works alike for every client."""
    done = threading.Event()

    def watch() -> None:
        while on_bytes and not done.wait(1):
            with suppress(FileNotFoundError):
                on_bytes(sum(path.lstat().st_size for path in folder.rglob("*")))

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
