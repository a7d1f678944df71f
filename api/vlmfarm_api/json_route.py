"""Routes whose body is JSON of a limited size."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Message

MAX_BODY_BYTES = 64 * 1024


class JsonRoute(APIRoute):
    """Starlette has a limit of its own, but its refusal is no problem document."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_within_limit(request: Request) -> Response:
            received = 0

            async def receive() -> Message:
                nonlocal received
                message = await request.receive()
                received += len(message.get("body", b""))
                if received > MAX_BODY_BYTES:
                    raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.")
                if received and "json" not in request.headers.get("content-type", "").partition(";")[0].lower():
                    raise HTTPException(415, "Send the body with Content-Type: application/json.")
                return message

            return await handle(Request(request.scope, receive))

        return handle_within_limit
