"""A job's events and log."""

from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse

from vlmfarm_api.access import Farm, Reader
from vlmfarm_api.event_streams import PAGE, EventStreams
from vlmfarm_core.jobs import LOG_CURSOR_HEADER, JobEvent, Page
from vlmfarm_storage.records import views

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"])
Cursor = Annotated[int, Query(ge=0, lt=2**53)]


@router.get("/events", response_model=Page[JobEvent], responses={200: {"content": {"text/event-stream": {}}}})
async def list_events(
    job_id: str,
    farm: Farm,
    caller: Reader,
    request: Request,
    after: Cursor = 0,
    limit: Annotated[int, Query(ge=1, le=PAGE)] = PAGE,
    last_event_id: Annotated[int, Header(ge=0, lt=2**53)] = 0,
) -> Page[JobEvent] | EventSourceResponse:
    """With `Accept: text/event-stream`, server-sent events until the job ends."""
    is_stream = "text/event-stream" in request.headers.get("accept", "")
    page = await run_in_threadpool(views.list_events, farm.database, job_id, after, 1 if is_stream else limit)
    if not is_stream:
        return page
    streams: EventStreams = request.app.state.event_streams
    streams.require_room(caller)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return EventSourceResponse(streams.follow(job_id, max(after, last_event_id), caller), headers=headers)


@router.get("/logs", response_class=PlainTextResponse)
def read_log(job_id: str, farm: Farm, after: Cursor = 0) -> PlainTextResponse:
    """What the engine wrote. Give the `Log-Cursor` header as `after` for what follows."""
    text, cursor = views.read_log(farm.database, job_id, after)
    return PlainTextResponse(text, headers={LOG_CURSOR_HEADER: str(cursor), "X-Content-Type-Options": "nosniff"})
