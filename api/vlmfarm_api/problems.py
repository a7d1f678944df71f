"""Every error leaves as an RFC 9457 problem document."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from vlmfarm_core.errors import ErrorCode, VlmfarmError, encodable
from vlmfarm_core.jobs import Problem
from vlmfarm_core.redaction import redact

MEDIA_TYPE = "application/problem+json"
_SCHEMA = Problem.model_json_schema()
_SCHEMA["properties"]["code"] = _SCHEMA.pop("$defs")["ErrorCode"]
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {"description": description, "content": {MEDIA_TYPE: {"schema": _SCHEMA}}}
    for status, description in (("4XX", "The request is refused."), (503, "The database or the store is away."))
}
_STATUSES = {
    ErrorCode.UNAUTHORIZED: 401,
    ErrorCode.FORBIDDEN: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.CONFLICT: 409,
    ErrorCode.QUEUE_FULL: 429,
    ErrorCode.INTERNAL: 500,
    ErrorCode.STORAGE_UNAVAILABLE: 503,
    ErrorCode.DISK_FULL: 507,
    ErrorCode.QUOTA_EXCEEDED: 507,
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "60"}, 503: {"Retry-After": "2"}}
_FAULTS_NAMED = 10


def add_problem_handlers(app: FastAPI) -> None:
    @app.exception_handler(VlmfarmError)
    async def known(_: Request, error: VlmfarmError) -> Response:
        status = _STATUSES.get(error.code, 422)
        return _problem(status, error.code, error.message, _HEADERS.get(status))

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        return _problem(422, ErrorCode.INVALID_REQUEST, "; ".join(map(_fault, error.errors()[:_FAULTS_NAMED])))

    @app.exception_handler(HTTPException)
    async def http(_: Request, error: HTTPException) -> Response:
        code = ErrorCode.NOT_FOUND if error.status_code == 404 else ErrorCode.INVALID_REQUEST
        return _problem(error.status_code, code, str(error.detail), error.headers)

    @app.exception_handler(Exception)
    async def unknown(_: Request, error: Exception) -> Response:
        return _problem(500, ErrorCode.INTERNAL, "The API failed. Its log has the cause.")


def _fault(fault: dict[str, Any]) -> str:
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']}, at character {fault['loc'][-1]}"
    place = ".".join(map(str, fault["loc"][1:8])) or fault["loc"][0]
    cause = "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
    return f"{place}: {cause}"


def _problem(status: int, code: ErrorCode, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    detail = encodable(redact(detail))  # it may quote half a surrogate pair
    problem = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail, code=code)
    return Response(problem.model_dump_json(), status, headers, MEDIA_TYPE)
