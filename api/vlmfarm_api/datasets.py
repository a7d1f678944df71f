"""Uploading a sample set."""

import time
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Annotated

from fastapi import APIRouter, Header, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from vlmfarm_api.access import Farm, Submitter
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES, CompressionSpec
from vlmfarm_storage.layout import UPLOADS
from vlmfarm_storage.objects import ObjectStore
from vlmfarm_storage.objects.folder import disk_errors
from vlmfarm_storage.sources import archive
from vlmfarm_storage.sources.access import UPLOAD_ID

router = APIRouter(prefix="/datasets", tags=["datasets"])
_ABANDONED_SECONDS = 6 * 3600
_BODY = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class Dataset(BaseModel):
    id: str = Field(description="Give it as a job's `dataset`.")


@router.post("", status_code=201, openapi_extra={"requestBody": _BODY})
async def upload_dataset(
    request: Request, farm: Farm, _: Submitter, content_length: Annotated[int, Header(include_in_schema=False)] = 0
) -> Dataset:
    """Takes a zip or tar archive as the body. The same files give the same id, however they are packed."""
    _check_size(content_length)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HTTPException(415, "Send the archive itself as the body, as `curl --data-binary @samples.zip` does.")
    folder = farm.settings.data_dir / "uploads"
    with disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        with NamedTemporaryFile(dir=folder) as file:
            await _receive(request, file)
            return await run_in_threadpool(_store, Path(file.name), farm.store)


def check_uploads(spec: CompressionSpec, store: ObjectStore) -> None:
    """A store that is away refuses no job: the engine looks again."""
    for name in filter(UPLOAD_ID.fullmatch, (spec.quantization.dataset, spec.quality.dataset or "")):
        try:
            store.check()
            if store.exists(f"{UPLOADS}/{name}"):
                continue
        except VlmfarmError:
            return
        raise archive.not_uploaded(name)


async def _receive(request: Request, file: IO[bytes]) -> None:
    try:
        async for chunk in request.stream():
            _check_size(file.tell() + len(chunk))
            await run_in_threadpool(file.write, chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The upload was broken off.") from None
    file.flush()


def _store(file: Path, store: ObjectStore) -> Dataset:
    upload = archive.upload_id(file)
    if not store.exists(key := f"{UPLOADS}/{upload}"):
        store.put_file(key, file)
    return Dataset(id=upload)


def _remove_abandoned(folder: Path) -> None:
    """What an API process was receiving when it was killed."""
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                file.unlink()


def _check_size(size: int) -> None:
    if size > MAX_ARCHIVE_BYTES:
        raise HTTPException(413, archive.too_large().message)
