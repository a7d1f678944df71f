"""An S3 prefix as a source."""

from collections.abc import Iterable
from pathlib import Path

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.objects.s3 import S3Store
from vlmfarm_storage.sources.base import RemoteSource, SourceFile


class S3Source(RemoteSource):
    def __init__(self, url: str) -> None:
        self.name = url
        self._store = S3Store(url)

    def _list(self) -> Iterable[SourceFile]:
        try:
            for stored in self._store.list():
                yield SourceFile(stored.key, stored.size, stored.version)
        except VlmfarmError as error:
            # A mistyped bucket is as empty as a mistyped prefix; waiting would not bring it back.
            if not isinstance(error.__cause__, self._store.client.exceptions.NoSuchBucket):
                raise

    def download(self, path: str, target: Path) -> None:
        changed = VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"{self.name}/{path} changed while it was being read.")
        try:
            self._store.get_file(path, target)
            # An object that was replaced since the listing must not be cached as the listed one.
            if self._store.version(path) != self.file(path).version:
                raise changed
        except FileNotFoundError:
            raise changed from None
