"""What uploads of sample sets and of checkpoints share: receiving a body, listing and deleting."""

import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from vlmfarm_api.access import Farm, Reader, Submitter
from vlmfarm_api.parameters import Limit, Text
from vlmfarm_api.slow_work import sweep_soon
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Page, StoredUpload
from vlmfarm_services.services import Services
from vlmfarm_storage.objects.folder import disk_errors
from vlmfarm_storage.records import uploads

BINARY_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}
_ABANDONED_SECONDS = 6 * 3600
_SPARE_BYTES = 256 * 2**20


class Upload(BaseModel):
    id: str = Field(description="Give it in a job from the same token or team.")


@asynccontextmanager
async def received(request: Request, farm: Services, most_bytes: int, too_large: str) -> AsyncIterator[Path]:
    """The body, in a file that lasts as long as the block."""
    if (size := int(request.headers.get("content-length", 0))) > most_bytes:
        raise HTTPException(413, too_large)
    folder = farm.settings.uploads_dir
    with disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        _require_disk(folder, size)
        with NamedTemporaryFile(dir=folder) as file:
            try:
                async for chunk in request.stream():
                    if file.tell() + len(chunk) > most_bytes:
                        raise HTTPException(413, too_large)
                    await run_in_threadpool(file.write, chunk)
            except ClientDisconnect:
                raise HTTPException(400, "The upload was broken off.") from None
            file.flush()
            yield Path(file.name)


def add_list_and_delete(router: APIRouter, id_prefix: str) -> None:
    @router.get("")
    def list_uploads(farm: Farm, caller: Reader, after: Text = None, limit: Limit = 50) -> Page[StoredUpload]:
        """Those that the token may use, in the order of their ids."""
        return uploads.list_uploads(farm.database, id_prefix, caller.sees_uploads_of, after or "", limit)

    @router.delete("/{upload_id}", status_code=204)
    async def delete_upload(upload_id: str, farm: Farm, caller: Submitter) -> None:
        """Also clears it from the workers' caches. 409 while a job that has not ended needs it."""
        if not (upload_id.startswith(id_prefix) and upload_id.isidentifier()):
            raise VlmfarmError(ErrorCode.NOT_FOUND, f"There is no upload {upload_id!r}.")
        await run_in_threadpool(uploads.delete, farm.database, upload_id, caller.sees_uploads_of)
        await sweep_soon(farm, caller, upload_id)


def _require_disk(folder: Path, size: int) -> None:
    """An embedded farm's database shares this disk, and must still be able to record a deletion."""
    disk = shutil.disk_usage(folder)
    if disk.free - size < min(_SPARE_BYTES, disk.total // 10):
        raise VlmfarmError(ErrorCode.DISK_FULL, "The API's disk has no room for the upload. Delete uploads or jobs.")


def _remove_abandoned(folder: Path) -> None:
    """What an API process was receiving or reading when it was killed."""
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
