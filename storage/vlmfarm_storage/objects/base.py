"""What every object store does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

CHUNK_SIZE = 1024 * 1024


@dataclass(frozen=True)
class StoredObject:
    key: str
    size: int
    version: str
    """Changes when the content does. It is no checksum."""


class ObjectStore(ABC):
    """Keys are relative paths with `/`. A prefix names a whole folder: `a/1` never matches `a/10/x`.

    A write is atomic. A missing key raises FileNotFoundError; any other failure is a VlmfarmError.
    """

    @abstractmethod
    def uri(self, prefix: str = "") -> str:
        """The address of a folder in the store, ending in `/`. `open_store` takes it."""

    @abstractmethod
    def put_file(self, key: str, source: Path, proceed: Callable[[], None] = lambda: None) -> None:
        """Calls `proceed` now and then, from any thread. If that raises, the upload stops."""

    @abstractmethod
    def put_bytes(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    def get_file(self, key: str, target: Path) -> None:
        """Writes `target` whole or not at all, and makes its folder."""

    @abstractmethod
    def stream(self, key: str, start: int = 0, stop: int | None = None) -> Iterator[bytes]:
        """The bytes from `start` up to, but without, `stop`."""

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[StoredObject]:
        """Every object below `prefix`, with keys relative to the store."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Removes the object if it is there."""

    @abstractmethod
    def delete_prefix(self, prefix: str) -> None:
        """Removes every object below `prefix`, and every upload to it that was never finished."""

    @abstractmethod
    def abort_uploads(self, prefix: str) -> None:
        """Removes only what unfinished uploads left below `prefix`."""

    @abstractmethod
    def check(self) -> None:
        """Raises soon unless the store answers."""

    def download_link(self, key: str) -> str | None:
        """An address that serves the object for a while without credentials, if the store has such a thing."""
        return None

    def read(self, key: str) -> bytes:
        return b"".join(self.stream(key))

    def exists(self, key: str) -> bool:
        try:
            self.size(key)
        except FileNotFoundError:
            return False
        return True
