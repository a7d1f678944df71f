"""The files of a job's bundle."""

import hashlib
import mimetypes
import re
import tarfile
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Header, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from vlmfarm_api.access import Caller, Farm, Reader
from vlmfarm_api.slow_work import in_own_thread, run_for_client
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Artifact, Page
from vlmfarm_core.manifest import BundleFile, stored_files
from vlmfarm_storage.database import Database
from vlmfarm_storage.objects import ObjectStore
from vlmfarm_storage.records import views
from vlmfarm_storage.tables import ResultRow

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"])
# Part of a bundle comes from the model's source, and must not run as this site's own page.
_HEADERS = {"Accept-Ranges": "bytes", "Content-Security-Policy": "sandbox", "X-Content-Type-Options": "nosniff"}
_TAR_END = bytes(2 * tarfile.BLOCKSIZE)


@router.get("/artifacts")
def list_artifacts(job_id: str, farm: Farm) -> Page[Artifact]:
    """Every file, manifest.json last. 409 unless the job has succeeded."""
    return Page[Artifact](items=artifacts_of(views.get_result(farm.database, job_id), job_id, farm.store))


@router.get("/artifacts/{path:path}", response_class=StreamingResponse, responses={206: {"description": "The range."}})
async def download_artifact(
    job_id: str,
    path: str,
    farm: Farm,
    caller: Reader,
    request: Request,
    wanted: Annotated[str, Header(alias="Range")] = "",
) -> StreamingResponse:
    result, file = await run_in_threadpool(_find_file, farm.database, job_id, path)
    part = _byte_range(wanted, file.size)
    start, stop = part or (0, file.size)
    headers = _HEADERS | {"Content-Length": str(stop - start), "ETag": f'"{file.sha256}"'}
    if part:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"
    chunks = farm.store.stream(f"{result.prefix}/{path}", *(part or ()))
    if not part:  # Whoever asks for ranges must check their sum.
        chunks = _checked(chunks, file)
    body = await _started(chunks, path, request, caller)
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return StreamingResponse(body, 206 if part else 200, headers, media_type)


@router.get("/bundle.tar", response_class=StreamingResponse)
async def download_bundle(job_id: str, farm: Farm, caller: Reader, request: Request) -> StreamingResponse:
    """Every file, in a folder named after the job."""
    result = await run_in_threadpool(views.get_result, farm.database, job_id)
    entries = [
        (_tar_header(f"{job_id}/{file.path}", file.size, result), file) for file in stored_files(result.manifest)
    ]

    def chunks() -> Iterator[bytes]:
        for header, file in entries:
            content = _checked(farm.store.stream(f"{result.prefix}/{file.path}"), file)
            yield header + next(content)
            yield from content
            yield _tar_padding(file)
        yield _TAR_END

    size = sum(len(header) + file.size + len(_tar_padding(file)) for header, file in entries) + len(_TAR_END)
    headers = {"Content-Length": str(size), "Content-Disposition": f"attachment; filename={job_id}.tar"}
    body = await _started(filter(None, chunks()), "The bundle", request, caller)
    return StreamingResponse(body, 200, headers, "application/x-tar")


async def _started(chunks: Iterator[bytes], name: str, request: Request, caller: Caller) -> AsyncIterator[bytes]:
    read = partial(next, chunks, b"")
    try:
        first = await run_for_client(request, "store", caller, read)  # while a failure can still be the answer
    except FileNotFoundError:
        raise VlmfarmError(ErrorCode.NOT_FOUND, f"{name} has been removed from the store.") from None

    async def body() -> AsyncIterator[bytes]:
        yield first
        while chunk := await in_own_thread("store", caller, read):
            yield chunk

    return body()


def _tar_header(path: str, size: int, result: ResultRow) -> bytes:
    """tarfile cannot hand out an archive piece by piece, so it writes only the headers."""
    entry = tarfile.TarInfo(path)
    entry.size, entry.mtime = size, int(result.created_at.timestamp())
    return entry.tobuf()


def _tar_padding(file: BundleFile) -> bytes:
    return bytes(-file.size % tarfile.BLOCKSIZE)


def artifacts_of(result: ResultRow, job_id: str, store: ObjectStore) -> list[Artifact]:
    return [
        Artifact(
            **file.model_dump(),
            url=f"/jobs/{job_id}/artifacts/{quote(file.path)}",
            direct_url=store.download_link(f"{result.prefix}/{file.path}"),
        )
        for file in stored_files(result.manifest)
    ]


def _find_file(database: Database, job_id: str, path: str) -> tuple[ResultRow, BundleFile]:
    result = views.get_result(database, job_id)
    if (file := next((file for file in stored_files(result.manifest) if file.path == path), None)) is None:
        raise VlmfarmError(ErrorCode.NOT_FOUND, f"The bundle has no file {path!r}.")
    return result, file


def _checked(chunks: Iterator[bytes], file: BundleFile) -> Iterator[bytes]:
    """Holds back the last chunk, so that a damaged file never arrives whole."""
    digest, held = hashlib.sha256(), b""
    for chunk in chunks:
        if held:
            yield held
        digest.update(held := chunk)
    if digest.hexdigest() != file.sha256:
        raise VlmfarmError(ErrorCode.INTERNAL, f"The stored {file.path} is damaged. Submit the job again.")
    yield held


def _byte_range(header: str, size: int) -> tuple[int, int] | None:
    """None for anything but one range: HTTP then lets the whole file be the answer."""
    if not (match := re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", header)) or header == "bytes=-":
        return None
    first, last = match.groups()
    start = int(first) if first else max(0, size - int(last))
    stop = min(size, int(last) + 1) if first and last else size
    if start >= stop:
        raise HTTPException(416, f"The file has {size} bytes.", {"Content-Range": f"bytes */{size}"})
    return start, stop
