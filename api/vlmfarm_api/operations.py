"""What operators and their probes ask."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from vlmfarm_api.access import Farm, Reader, WholeFarm
from vlmfarm_api.metrics import FarmCollector
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Identity, Page, QueueSummary, Worker
from vlmfarm_storage.records import views, workers

router = APIRouter(tags=["operations"])


@router.get("/me")
async def identify(caller: Reader) -> Identity:
    return Identity(name=caller.name, scope=caller.scope, team=caller.team)


@router.get("/workers")
def list_workers(farm: Farm) -> Page[Worker]:
    """The workers that are alive."""
    return Page[Worker](items=workers.list_workers(farm.database))


@router.get("/queue")
def summarize_queue(farm: Farm) -> QueueSummary:
    return views.summarize_queue(farm.database)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(farm: Farm, caller: Reader) -> PlainTextResponse:
    """For Prometheus. Every API process gives the same figures, those of the whole farm."""
    if caller.team:
        raise VlmfarmError(ErrorCode.NOT_FOUND, "The whole farm's metrics need a token without a team.")
    return PlainTextResponse(generate_latest(FarmCollector(farm.database)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
def ready(farm: WholeFarm) -> dict[str, str]:
    """503 unless the database answers and is migrated. Jobs are accepted without the broker and the store."""
    try:
        farm.database.check()
    except VlmfarmError as error:
        # This route takes no token, so it names no host or user.
        cause = "does not answer" if error.code == ErrorCode.STORAGE_UNAVAILABLE else "needs `vlmfarm migrate`"
        raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"The database {cause}.") from error
    try:
        farm.refuse_other_store()
    except VlmfarmError as error:
        raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, "This process's store is not the farm's.") from error
    return {"status": "ok"}
