"""Uploading, listing and deleting sample sets."""

import json
import signal
import subprocess
import sys
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from anyio import from_thread
from fastapi import APIRouter, HTTPException, Query, Request

from vlmfarm_api.access import Caller, Farm, Submitter
from vlmfarm_api.slow_work import run_for_client
from vlmfarm_api.uploads import BINARY_BODY, Upload, add_list_and_delete, received
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.processes import ProcessGroup
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES
from vlmfarm_engine.samples.columns import PICTURE_SUFFIXES
from vlmfarm_engine.samples.tables import TABLE_SUFFIXES
from vlmfarm_services.services import Services
from vlmfarm_storage.records import uploads
from vlmfarm_storage.records.transitions import storable
from vlmfarm_storage.sources import archive

router = APIRouter(prefix="/datasets", tags=["datasets"])
add_list_and_delete(router, "ds_")
_CHECK = [sys.executable, "-P", "-m", "vlmfarm_engine.samples.check_upload"]
# With these the web page refuses an archive before it uploads it.
_LIMITS = {"x-max-bytes": MAX_ARCHIVE_BYTES, "x-sample-suffixes": [*PICTURE_SUFFIXES, *TABLE_SUFFIXES]}


class Dataset(Upload):
    rows: int


@router.post("", status_code=201, openapi_extra=BINARY_BODY | _LIMITS)
async def upload_dataset(
    request: Request,
    farm: Farm,
    caller: Submitter,
    name: Annotated[str, Query(max_length=1024, description="What errors and lists call the set.")] = "The upload",
) -> Dataset:
    """Takes a zip or tar archive as the body, and reads it. The same files give the same id in any packing."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise HTTPException(415, "Send the archive itself as the body, as `curl --data-binary @samples.zip` does.")
    async with received(request, farm, MAX_ARCHIVE_BYTES, archive.too_large().message) as file:
        dataset = await run_for_client(request, "archive", caller, partial(_read, file, name))
        await run_for_client(request, "store", caller, partial(_store, file, name, dataset, farm, caller))
        return dataset


def _read(file: Path, name: str) -> Dataset:
    """In a child process, which ends if the client leaves: a few kilobytes can unpack to gigabytes."""
    printed = None
    with (
        TemporaryDirectory(dir=file.parent) as scratch,
        ProcessGroup() as group,
        group.start([*_CHECK, json.dumps(name), str(file), scratch], stdout=subprocess.PIPE) as child,
        closing(group),  # First, since leaving `child` waits for it.
    ):
        while printed is None:
            from_thread.check_cancelled()
            with suppress(subprocess.TimeoutExpired):
                printed, _ = child.communicate(timeout=0.1)
    if child.returncode == -signal.SIGKILL:
        raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"{name}: Its reader was killed, probably for its memory.")
    if child.returncode:
        raise VlmfarmError(ErrorCode.INVALID_DATASET, f"{name}: Reading it failed, with status {child.returncode}.")
    if "code" in (answer := json.loads(printed)):
        raise VlmfarmError(ErrorCode(answer["code"]), answer["message"])
    return Dataset(**answer)


def _store(file: Path, name: str, dataset: Dataset, farm: Services, caller: Caller) -> None:
    farm.confirm_store()
    size = file.stat().st_size
    with uploads.storing(farm.database, dataset.id, caller.owner, size, name=storable(name), rows=dataset.rows) as key:
        # Even over a copy that is there: it may be damaged, and a quick answer would tell that someone has the set.
        farm.store.put_file(key, file)
