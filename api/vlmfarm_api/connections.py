"""Limits on clients' connections. uvicorn has no time-out before a request, and its own cap refuses /healthz too."""

import asyncio
import resource
import socket
import time
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

ACCEPTED_AT_ONCE = 32
"""asyncio accepts this many before it shows us any."""
_BACKLOG = 2048
_OTHER_FILES = 400
_HEADER_SECONDS = 10
_SILENT_SECONDS = 60
_HEAD_START = 5
"""Seconds that a connection which has made a request has over a silent one, when one must go."""


def connection_limit(wanted: int) -> int:
    """Raises the process's limit of open files as far as it goes. Each connection may hold one more file open."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = 2 * wanted + _OTHER_FILES
    if most_files != resource.RLIM_INFINITY:
        files = min(files, most_files)
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, most_files))
    return max(16, (files - _OTHER_FILES) // 2)


class Listener(socket.socket):
    def listen(self, backlog: int = 0, /) -> None:
        """asyncio uses one number both for the kernel's queue and for how many it accepts at once."""
        super().listen(_BACKLOG)


class Turnstile:
    """Starts one request in a turn of the event loop, so that /healthz is read and answered ahead of a crowd."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != "/healthz":
            async with self._turn:
                await asyncio.sleep(0)
        await self._app(scope, receive, send)


class LimitedProtocol(H11Protocol):
    """Closes a connection whose client keeps it waiting. At the limit, the one that has waited longest goes first."""

    def __init__(self, limit: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limit = limit
        self._unsent = 0
        self.waiting_since = time.monotonic()

    @property
    def waits_for_client(self) -> bool:
        if self._is_between_requests():
            return True
        return self.flow.write_paused or (self.cycle.more_body and not self.flow.read_paused)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_HEADER_SECONDS, self._check)
        if len(self.connections) > self._limit:
            others = (one for one in self.connections if isinstance(one, LimitedProtocol) and one is not self)
            waiting = (one for one in others if one.waits_for_client)
            min(waiting, key=lambda one: one.waiting_since + _HEAD_START * bool(one.cycle), default=self).drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self._is_between_requests():  # Headers that trickle in earn no time.
            self.waiting_since = time.monotonic()

    def resume_writing(self) -> None:
        self.waiting_since = time.monotonic()
        super().resume_writing()

    def on_response_complete(self) -> None:
        self.waiting_since = time.monotonic()
        super().on_response_complete()

    def drop(self) -> None:
        self.connections.discard(self)  # At once, so that the next new connection drops another.
        self.transport.abort()

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _check(self) -> None:
        unsent_before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if not self.waits_for_client or self._unsent != unsent_before:
            self.waiting_since = time.monotonic()
        patience = _HEADER_SECONDS if self._is_between_requests() and not self._unsent else _SILENT_SECONDS
        if time.monotonic() - self.waiting_since >= patience:
            self.drop()
        else:
            self._timer = self.loop.call_later(_HEADER_SECONDS / 2, self._check)
