"""The web page and the API's docs page. Both are static files: the data comes from the API, with the user's token."""

from pathlib import Path

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles

STATIC = Path(__file__).parent / "static"

# No script but our files, and no other host. Swagger UI and a bundle's report need inline styles and pictures.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_web_pages(app: FastAPI) -> None:
    app.add_route("/", _home, include_in_schema=False)
    app.add_route("/docs", _docs, include_in_schema=False)
    app.mount("/static/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    app.mount("/static", StaticFiles(directory=STATIC))


async def _home(_: Request) -> FileResponse:
    return FileResponse(STATIC.parent / "index.html", headers=_HEADERS)


async def _docs(_: Request) -> FileResponse:
    return FileResponse(STATIC.parent / "docs.html", headers=_HEADERS)
