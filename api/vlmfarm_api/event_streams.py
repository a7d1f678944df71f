"""Follows jobs' events for any number of streams, with one look at the database for them all."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass, field

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import format_sse_event

from vlmfarm_api.access import Access, Caller
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.jobs import ENDED
from vlmfarm_storage.database import Database
from vlmfarm_storage.records import views

PAGE = 10_000
_POLL_SECONDS = 0.25
_POLLS_TO_A_PING = 40
_PING = format_sse_event(comment="ping")


@dataclass(eq=False)
class _Stream:
    job_id: str
    after: int
    caller: Caller
    unsent: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)
    """None ends the stream."""


@dataclass
class _News:
    events: list[tuple[int, bytes]]
    is_over: bool


class EventStreams:
    def __init__(self, database: Database, access: Access, most_connections: int) -> None:
        self._database, self._access = database, access
        self._most_in_all, self._most_of_one = most_connections * 3 // 4, most_connections // 2
        self._streams: set[_Stream] = set()
        self._poller: asyncio.Task[None] | None = None

    def require_room(self, caller: Caller) -> None:
        """Streams never wait for their client, so unlimited they could take every connection."""
        own = sum(stream.caller.owner == caller.owner for stream in self._streams)
        if len(self._streams) >= self._most_in_all or own >= self._most_of_one:
            raise HTTPException(429, "Too many event streams are open. Close some, or poll.", {"Retry-After": "10"})

    async def follow(self, job_id: str, after: int, caller: Caller) -> AsyncIterator[bytes]:
        """Only for a job that the caller may see. A token that has been revoked gets no further event."""
        self._streams.add(stream := _Stream(job_id, after, caller))
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            while (text := await stream.unsent.get()) is not None:
                yield text
        finally:
            self._streams.discard(stream)

    async def _poll(self) -> None:
        polls = 0
        try:
            while self._streams:
                await self._pass_on_news(ping=(polls := polls + 1) % _POLLS_TO_A_PING == 0)
                await asyncio.sleep(_POLL_SECONDS)
        except VlmfarmError:
            pass  # The streams end, and each client's next request says why.
        finally:
            for stream in list(self._streams):
                self._end(stream)

    async def _pass_on_news(self, ping: bool) -> None:
        streams, cursors = list(self._streams), defaultdict(list)
        for stream in streams:
            cursors[stream.job_id].append(stream.after)
        secrets = {stream.caller.secret for stream in streams}
        news, admitted = await run_in_threadpool(self._read, {job: min(own) for job, own in cursors.items()}, secrets)
        for stream in streams:
            if stream.caller.secret not in admitted or (own := news.get(stream.job_id)) is None:
                self._end(stream)
                continue
            if unseen := [(event_id, text) for event_id, text in own.events if event_id > stream.after]:
                stream.after = unseen[-1][0]
                stream.unsent.put_nowait(b"".join(text for _, text in unseen))
            elif ping:
                stream.unsent.put_nowait(_PING)
            if own.is_over:
                self._end(stream)

    def _read(
        self, cursors: Mapping[str, int], secrets: Collection[str | None]
    ) -> tuple[dict[str, _News], Collection[str | None]]:
        news = {}
        for job_id, (status, last_id) in views.latest_events(self._database, cursors).items():
            behind = last_id > cursors[job_id]
            events = views.events_after(self._database, job_id, cursors[job_id], PAGE) if behind else []
            texts = [(one.id, format_sse_event(data_str=one.model_dump_json(), id=str(one.id))) for one in events]
            news[job_id] = _News(texts, is_over=status in ENDED and len(events) < PAGE)
        return news, self._access.still_admitted(secrets)

    def _end(self, stream: _Stream) -> None:
        self._streams.discard(stream)
        stream.unsent.put_nowait(None)
