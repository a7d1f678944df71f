"""Single files of a source: their identity, and a copy on this machine."""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vlmfarm_core.files import file_sha256
from vlmfarm_engine.system.cache import Cache, content_key
from vlmfarm_storage.sources import FileSource
from vlmfarm_storage.sources.base import changed_meanwhile

# A small file can be rewritten within one tick of the file system's clock, and costs nothing to read again.
_ALWAYS_HASHED_BYTES = 2**20


class PinnedFiles:
    """A file's digest is taken once, and its copy has that very content, whatever becomes of the original."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._digests: dict[tuple[FileSource, str], str] = {}

    def digest(self, source: FileSource, path: str) -> str:
        """Changes when the content does. Nothing is downloaded, and a large local file is read only once."""
        if (source, path) not in self._digests:
            self._digests[source, path] = self._digest(source, path)
        return self._digests[source, path]

    def copy(self, source: FileSource, path: str, on_bytes: Callable[[int], None] | None = None) -> Path:
        """`on_bytes` hears how much has arrived, from another thread."""
        digest, local = self.digest(source, path), source.local_path(path)

        def fetch(folder: Path) -> None:
            with _watching(folder, on_bytes):
                if local is None:
                    source.download(path, folder / "file")
                elif file_sha256(shutil.copyfile(local, folder / "file")) != digest:
                    raise changed_meanwhile(source, path)

        return (
            self._cache.entry("downloads", digest if local else content_key(source.name, path, digest), fetch) / "file"
        )

    def read(self, source: FileSource, path: str) -> bytes:
        return self.copy(source, path).read_bytes()

    def _digest(self, source: FileSource, path: str) -> str:
        file, local = source.file(path), source.local_path(path)
        if local is None:
            return f"{file.version}-{file.size}"
        if file.size <= _ALWAYS_HASHED_BYTES:
            return file_sha256(local)

        def remember(folder: Path) -> None:
            (folder / "sha256").write_text(file_sha256(local))
            if source.file(path) != file:
                raise changed_meanwhile(source, path)

        key = content_key(str(local), file.size, file.version)
        return (self._cache.entry("hashes", key, remember) / "sha256").read_text()


def local_copy(source: FileSource, path: str, cache: Cache) -> Path:
    """For a caller that hashes what it reads: a file on this machine is given where it is."""
    return source.local_path(path) or PinnedFiles(cache).copy(source, path)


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
