"""A job's events and log."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, format_sse_event

from vlmfarm_api.access import CAN_READ, Farm, Reader
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.jobs import ENDED, LOG_CURSOR_HEADER, JobEvent, Page
from vlmfarm_storage.database import Database
from vlmfarm_storage.records import views

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"], dependencies=[CAN_READ])
Cursor = Annotated[int, Query(ge=0, lt=2**53)]
_PAGE = 10_000
_POLL_SECONDS = 0.25
_POLLS_TO_A_TOKEN_CHECK, _POLLS_TO_A_PING = 4, 40


@router.get("/events", response_model=Page[JobEvent], responses={200: {"content": {"text/event-stream": {}}}})
def list_events(
    job_id: str,
    farm: Farm,
    caller: Reader,
    request: Request,
    after: Cursor = 0,
    limit: Annotated[int, Query(ge=1, le=_PAGE)] = _PAGE,
    last_event_id: Annotated[int, Header(ge=0, lt=2**53)] = 0,
) -> Page[JobEvent] | EventSourceResponse:
    """With `Accept: text/event-stream`, server-sent events until the job ends."""
    page, _ = views.list_events(farm.database, job_id, after, limit)
    if "text/event-stream" not in request.headers.get("accept", ""):
        return page
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    check_token = partial(request.app.state.access.identify, caller.secret)
    return EventSourceResponse(_follow(farm.database, job_id, max(after, last_event_id), check_token), headers=headers)


@router.get("/logs", response_class=PlainTextResponse)
def read_log(job_id: str, farm: Farm, after: Cursor = 0) -> PlainTextResponse:
    """What the engine wrote. Give the `Log-Cursor` header as `after` for what follows."""
    text, cursor = views.read_log(farm.database, job_id, after)
    return PlainTextResponse(text, headers={LOG_CURSOR_HEADER: str(cursor), "X-Content-Type-Options": "nosniff"})


async def _follow(
    database: Database, job_id: str, after: int, check_token: Callable[[], object]
) -> AsyncIterator[bytes]:
    """A token that has been revoked gets no further event, and its stream ends within a second or two."""
    with suppress(VlmfarmError):  # the stream ends, and the client's next request says why
        while True:
            for poll in range(_POLLS_TO_A_PING):
                page, status = await run_in_threadpool(views.list_events, database, job_id, after, _PAGE)
                if page.items or poll % _POLLS_TO_A_TOKEN_CHECK == 0:
                    await run_in_threadpool(check_token)
                for event in page.items:
                    after = event.id
                    yield format_sse_event(data_str=event.model_dump_json(), id=str(after))
                if status in ENDED and page.next is None:
                    return
                await asyncio.sleep(_POLL_SECONDS)
            yield format_sse_event(comment="ping")
