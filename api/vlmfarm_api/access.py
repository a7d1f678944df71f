"""Who may call the API. Without tokens that is any program on this machine, but no web page of another site."""

import ipaddress
import logging
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import unquote

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Scope
from vlmfarm_services.services import Services
from vlmfarm_storage.records import tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    name: str | None
    scope: Scope
    secret: str | None = field(default=None, repr=False)
    team: str = ""

    @property
    def owner(self) -> str:
        """Whom its uploads belong to. No token's name has a colon."""
        return f"team:{self.team}" if self.team else self.name or ""

    @property
    def sees_uploads_of(self) -> str | None:
        """None for all that its view of the database has."""
        return None if self.scope == "admin" else self.owner


class Access:
    def __init__(self, services: Services) -> None:
        self._database = services.database
        self._admin_token = services.settings.admin_token
        self._closed = self._admin_token is not None

    def needs_tokens(self) -> bool:
        """From the first token on, for good: revoking the last does not open the API."""
        with _outage_unexplained():
            self._closed = self._closed or tokens.any_token(self._database)
        return self._closed

    def identify(self, secret: str | None) -> Caller:
        if not self.needs_tokens():
            return Caller(None, "admin")
        if not secret:
            raise VlmfarmError(ErrorCode.UNAUTHORIZED, "This API needs a token: Authorization: Bearer TOKEN.")
        if self._admin_token and secrets.compare_digest(secret.encode(), self._admin_token.encode()):
            return Caller("VLMFARM_ADMIN_TOKEN", "admin", secret)
        with _outage_unexplained():
            if token := tokens.find_token(self._database, secret):
                return Caller(token.name, token.scope, secret, token.team)
        raise VlmfarmError(ErrorCode.UNAUTHORIZED, "The token is unknown or has been revoked.")

    def still_admitted(self, secrets: Collection[str | None]) -> Collection[str | None]:
        """Of those that `identify` has once taken."""
        if not self.needs_tokens():
            return secrets
        return {*tokens.still_valid(self._database, list(filter(None, secrets))), *filter(None, [self._admin_token])}


@contextmanager
def _outage_unexplained() -> Iterator[None]:
    """Nobody knows yet who is asking, so the database's host and user go to the log alone."""
    try:
        yield
    except VlmfarmError as error:
        log.warning("%s", error)
        raise VlmfarmError(error.code, "The database does not answer. The API's log has the cause.") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def refuse_other_sites(request: Request) -> None:
    """Host gives away a page that has pointed its own name at this machine, and Origin any other."""
    host = request.headers.get("host", "")
    name, _, port = host.rpartition(":")
    if not is_loopback(name if port.isdigit() else host):
        refusal = f"for the Host {host}"
    elif (origin := request.headers.get("origin")) not in (None, f"http://{host}"):
        refusal = f"from the Origin {origin}"
    else:
        return
    if not await run_in_threadpool(request.app.state.access.needs_tokens):
        raise VlmfarmError(ErrorCode.FORBIDDEN, f"Without tokens, this API takes no request {refusal}.")


def _caller(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
) -> Caller:
    found: Caller = request.app.state.access.identify(bearer.credentials if bearer else _download_cookie(request))
    return found


def _download_cookie(request: Request) -> str:
    """A browser's own download can send no header. The web page sets this cookie for one path and a few seconds."""
    return unquote(request.cookies.get("vlmfarm-download", "")) if request.method == "GET" else ""


Reader = Annotated[Caller, Depends(_caller)]


async def _submitter(caller: Reader) -> Caller:
    if caller.scope == "read":
        raise VlmfarmError(ErrorCode.FORBIDDEN, "This needs the scope submit, and the token has read.")
    return caller


async def _whole_farm(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


WholeFarm = Annotated[Services, Depends(_whole_farm)]
"""Only for the routes that take no token."""


async def _callers_farm(farm: WholeFarm, caller: Reader) -> Services:
    return farm.of_team(caller.team)


Submitter = Annotated[Caller, Depends(_submitter)]
Farm = Annotated[Services, Depends(_callers_farm)]
"""Needs a token, and has only the rows of the token's team. No route keeps teams apart by itself."""
