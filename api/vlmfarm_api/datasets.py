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

from vlmfarm_api.access import Caller, Farm, Submitter
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES, CompressionSpec
from vlmfarm_storage.layout import UPLOADS
from vlmfarm_storage.objects.folder import disk_errors
from vlmfarm_storage.records import uploads
from vlmfarm_storage.sources import archive
from vlmfarm_storage.sources.access import UPLOAD_ID
from vlmfarm_workers.services import Services

router = APIRouter(prefix="/datasets", tags=["datasets"])
_ABANDONED_SECONDS = 6 * 3600
_BODY = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class Dataset(BaseModel):
    id: str = Field(description="Give it as the `dataset` of a job from the same token.")


@router.post("", status_code=201, openapi_extra={"requestBody": _BODY})
async def upload_dataset(
    request: Request, farm: Farm, caller: Submitter, content_length: Annotated[int, Header(include_in_schema=False)] = 0
) -> Dataset:
    """Takes a zip or tar archive as the body. The same files give the same id, however they are packed."""
    _check_size(content_length)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HTTPException(415, "Send the archive itself as the body, as `curl --data-binary @samples.zip` does.")
    folder = farm.settings.uploads_dir
    with disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        with NamedTemporaryFile(dir=folder) as file:
            await _receive(request, file)
            return await run_in_threadpool(_store, Path(file.name), farm, caller)


def check_uploads(spec: CompressionSpec, farm: Services, caller: Caller) -> None:
    """Another token's upload gets the same answer as one that does not exist."""
    for name in filter(UPLOAD_ID.fullmatch, (spec.quantization.dataset, spec.quality.dataset or "")):
        may_use = caller.scope == "admin" or uploads.is_owner(farm.database, name, caller.name or "")
        if not may_use or _is_missing(name, farm):
            raise archive.not_uploaded(name)


def _is_missing(upload: str, farm: Services) -> bool:
    """A store that is away refuses no job: the engine looks again."""
    try:
        farm.store.check()
        return not farm.store.exists(f"{UPLOADS}/{upload}")
    except VlmfarmError:
        return False


async def _receive(request: Request, file: IO[bytes]) -> None:
    try:
        async for chunk in request.stream():
            _check_size(file.tell() + len(chunk))
            await run_in_threadpool(file.write, chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The upload was broken off.") from None
    file.flush()


def _store(file: Path, farm: Services, caller: Caller) -> Dataset:
    upload = archive.upload_id(file)
    farm.confirm_store()
    # Even over a copy that is there: it may be damaged, and a quick answer would tell that someone has the same set.
    farm.store.put_file(f"{UPLOADS}/{upload}", file)
    if caller.name:
        uploads.add_owner(farm.database, upload, caller.name)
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
