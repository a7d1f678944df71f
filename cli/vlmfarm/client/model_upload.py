"""Sends a local checkpoint or adapter in parts, skipping those that the farm already has from this token."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from vlmfarm.client.connection import Connection
from vlmfarm_core.checkpoints import (
    LICENCE_PREFIXES,
    MAX_CHECKPOINT_BYTES,
    PART_BYTES,
    CheckpointFile,
    CheckpointListing,
)
from vlmfarm_core.errors import ErrorCode, VlmfarmError, encodable
from vlmfarm_storage.sources.fine_tunes import ADAPTER_CONFIG, adapter_weights, has_base_weights, is_adapter, named_base
from vlmfarm_storage.sources.folder import FolderSource
from vlmfarm_storage.sources.model_files import LOADED_FILE, model_files, small_files

_CONNECTIONS = 4
_CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class _Part:
    """Iterating reads it again from the start, so that a request can be repeated."""

    file: Path
    start: int
    size: int

    def __iter__(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, self.size - done))


def upload_model(connection: Connection, folder: Path, on_bytes: Callable[[int, int], None]) -> str:
    sizes = {path: (folder / path).stat().st_size for path in _needed_files(FolderSource(folder))}
    if (total := sum(sizes.values())) > MAX_CHECKPOINT_BYTES:
        message = f"{folder} is past the limit of {MAX_CHECKPOINT_BYTES >> 30} GiB for an upload. Put it on S3."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
    parts = [
        (path, _Part(folder / path, start, min(PART_BYTES, size - start)))
        for path, size in sizes.items()
        for start in range(0, size, PART_BYTES)
    ]
    files = {path: CheckpointFile(path=path, size=size, parts=[]) for path, size in sizes.items()}
    pool, done = ThreadPoolExecutor(_CONNECTIONS), 0
    try:
        for (path, part), sha256 in zip(parts, pool.map(lambda one: _send(connection, one[1]), parts), strict=True):
            files[path].parts.append(sha256)
            on_bytes(done := done + part.size, total)
    finally:
        pool.shutdown(cancel_futures=True)
    listing = CheckpointListing(files=list(files.values()))
    name = encodable(folder.resolve().name)
    connection.request("POST", "/checkpoints", params={"name": name}, json=listing.model_dump(), timeout=300)
    return listing.id


def local_base(folder: Path) -> Path | None:
    """The folder on this machine that a lone adapter names as its base. The farm could not find it."""
    source = FolderSource(folder)
    if not is_adapter(source) or has_base_weights(source):
        return None
    name, _ = named_base(source, lambda own, path: own.read(path))
    return Path(name).absolute() if name and os.path.isfile(Path(name, "config.json")) else None  # noqa: PTH113


def _needed_files(source: FolderSource) -> list[str]:
    """No optimizer state, second set of weights, code or stray file leaves this machine."""
    wanted = re.compile(
        rf"{LOADED_FILE.pattern}|README\.md|.*\.index\.json|.*\.xml|(?i:{'|'.join(LICENCE_PREFIXES)})[\w.-]*"
    )
    files = model_files(source, source.read) if has_base_weights(source) else None
    small = files.configs if files else small_files(source)
    adapter = [ADAPTER_CONFIG, adapter_weights(source)] if is_adapter(source) else []
    return sorted({*filter(wanted.fullmatch, small), *(files.weights if files else ()), *adapter})


def _send(connection: Connection, part: _Part) -> str:
    digest = hashlib.sha256()
    for chunk in part:
        digest.update(chunk)
    path = f"/checkpoints/parts/{digest.hexdigest()}"
    try:
        connection.request("GET", path)
    except VlmfarmError as error:
        if error.code != ErrorCode.NOT_FOUND:
            raise
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(part.size)}
        connection.request("PUT", path, content=part, headers=headers, timeout=300)
    return digest.hexdigest()
