"""Uploading a checkpoint or an adapter part by part, and listing and deleting those."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Path, Request
from pydantic import BaseModel

from vlmfarm_api.access import Farm, Submitter
from vlmfarm_api.json_route import JsonRoute
from vlmfarm_api.parameters import Text
from vlmfarm_api.slow_work import run_for_client
from vlmfarm_api.uploads import BINARY_BODY, Upload, add_list_and_delete, received
from vlmfarm_core.checkpoints import PART_BYTES, SHA256_PATTERN, CheckpointListing
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.files import file_sha256
from vlmfarm_storage.records import uploads

router = APIRouter(prefix="/checkpoints", tags=["checkpoints"])
add_list_and_delete(router, "md_")
Sha256 = Annotated[str, Path(pattern=SHA256_PATTERN)]


class StoredPart(BaseModel):
    size: int


@router.get("/parts/{sha256}")
async def get_part(sha256: Sha256, request: Request, farm: Farm, caller: Submitter) -> StoredPart:
    """404 unless this token or its team has sent the part, so that nobody learns what others have."""

    def find() -> StoredPart:
        if uploads.is_owner(farm.database, sha256, caller.owner):
            with suppress(FileNotFoundError):
                return StoredPart(size=farm.store.size(uploads.key_of(sha256)))
        raise VlmfarmError(ErrorCode.NOT_FOUND, "This token has not sent that part.")

    return await run_for_client(request, "store", caller, find)


@router.put("/parts/{sha256}", status_code=204, openapi_extra=BINARY_BODY)
async def put_part(sha256: Sha256, request: Request, farm: Farm, caller: Submitter) -> None:
    """Takes up to 64 MiB of a file as the body."""

    def store() -> None:
        if file_sha256(file) != sha256:
            message = (
                "The part does not have the SHA-256 that it was sent under. Did the file change during the upload?"
            )
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
        farm.confirm_store()
        with uploads.storing(farm.database, sha256, caller.owner, file.stat().st_size) as key:
            farm.store.put_file(key, file)

    async with received(request, farm, PART_BYTES, f"A part is at most {PART_BYTES >> 20} MiB.") as file:
        await run_for_client(request, "store", caller, store)


async def finish_upload(
    listing: CheckpointListing, request: Request, farm: Farm, caller: Submitter, name: Text = None
) -> Upload:
    """Joins parts that this token has sent into files. The same files give the same id. `name` is for lists."""
    if len({file.path for file in listing.files}) < len(listing.files):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "The list names a file twice.")

    def store() -> None:
        farm.confirm_store()
        with uploads.storing_checkpoint(farm.database, listing, caller.owner, name) as key:
            farm.store.put_bytes(key, listing.model_dump_json().encode())

    await run_for_client(request, "store", caller, store)
    return Upload(id=listing.id)


router.add_api_route("", finish_upload, methods=["POST"], status_code=201, route_class_override=JsonRoute)
