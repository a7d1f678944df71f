"""An uploaded checkpoint as a source. Keys are relative to the store's folder of uploads."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from vlmfarm_core.checkpoints import CheckpointListing
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.sources.base import RemoteSource, SourceFile


def listing_key(upload: str) -> str:
    return f"checkpoints/{upload}"


def part_key(sha256: str) -> str:
    return f"checkpoints/parts/{sha256}/bytes"


def no_such_checkpoint(upload: str) -> VlmfarmError:
    message = f"No model was uploaded under the id {upload}, or not with this token. Upload it first."
    return VlmfarmError(ErrorCode.MODEL_NOT_FOUND, message)


class UploadedSource(RemoteSource):
    def __init__(self, upload: str, uploads_url: str) -> None:
        self.name, self._store = upload, open_store(uploads_url)
        try:
            listing = CheckpointListing.model_validate_json(self._store.read(listing_key(upload)))
        except FileNotFoundError:
            raise no_such_checkpoint(upload) from None
        except ValidationError:
            raise self._damaged("its list of files") from None
        if listing.id != upload:
            raise self._damaged("its list of files")
        self._listed = {file.path: file for file in listing.files}

    def _list(self) -> Iterable[SourceFile]:
        for file in self._listed.values():
            yield SourceFile(file.path, file.size, hashlib.sha256("".join(file.parts).encode()).hexdigest())

    def download(self, path: str, target: Path) -> None:
        with target.open("wb") as file:
            for part in self._listed[path].parts:
                digest = hashlib.sha256()
                try:
                    for chunk in self._store.stream(part_key(part)):
                        digest.update(chunk)
                        file.write(chunk)
                except FileNotFoundError:
                    raise self._damaged(path) from None
                if digest.hexdigest() != part:  # Once it is gone, the next upload sends it again.
                    self._store.delete(part_key(part))
                    raise self._damaged(path)

    def read_start(self, path: str, size: int) -> bytes:
        try:
            return b"".join(
                chunk for part in self._listed[path].parts[:1] for chunk in self._store.stream(part_key(part), 0, size)
            )
        except FileNotFoundError:
            raise self._damaged(path) from None

    def _damaged(self, what: str) -> VlmfarmError:
        message = f"The stored copy of the model {self.name} is damaged, in {what}. Upload it again, and retry the job."
        return VlmfarmError(ErrorCode.INVALID_MODEL, message)
