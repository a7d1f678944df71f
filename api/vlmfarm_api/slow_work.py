"""Work that waits on a store or a source, or reads what a client sent.

It has threads of its own, a few for each caller and kind, so it can hold up neither other requests nor other callers.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import anyio
from anyio.lowlevel import RunVar
from fastapi import HTTPException, Request

from vlmfarm_api.access import Caller
from vlmfarm_core.errors import VlmfarmError
from vlmfarm_services.services import Services

Kind = Literal["store", "submission", "estimate", "archive"]
_THREADS: dict[Kind, int] = {"store": 16, "submission": 4, "estimate": 2, "archive": 1}
_SWEEP_SECONDS = 2
_limiters: RunVar[dict[tuple[Kind, str], anyio.CapacityLimiter]] = RunVar("limiters")  # One for each event loop.


async def in_own_thread[Result](kind: Kind, caller: Caller, work: Callable[[], Result]) -> Result:
    """If it is cancelled while it waits for a thread, it never runs."""
    _limiters.set(limiters := _limiters.get({}))
    if (kind, caller.owner) not in limiters:
        limiters[kind, caller.owner] = anyio.CapacityLimiter(_THREADS[kind])
    return await anyio.to_thread.run_sync(work, limiter=limiters[kind, caller.owner])


async def run_for_client[Result](request: Request, kind: Kind, caller: Caller, work: Callable[[], Result]) -> Result:
    """Like `in_own_thread`, and cancels the work when the client leaves. Read the request's body first."""

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as scope:
        watch = asyncio.create_task(cancel_on_disconnect())
        try:
            return await in_own_thread(kind, caller, work)
        finally:
            watch.cancel()
    raise HTTPException(400, "The client has left.")


async def sweep_soon(farm: Services, caller: Caller, deleted_id: str) -> None:
    """Removes the files before the answer, unless the store is slow or away. Then a worker's task does it."""

    def sweep() -> None:
        with suppress(VlmfarmError):
            farm.store.check()  # It gives up sooner.
            farm.sweep(deleted_id)

    with anyio.move_on_after(_SWEEP_SECONDS):
        await in_own_thread("store", caller, sweep)
