"""Who may call the API. Without tokens that is any program on this machine, but no web page of another site."""

import ipaddress
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Scope
from vlmfarm_storage.records import tokens
from vlmfarm_workers.services import Services

log = logging.getLogger(__name__)
_SCOPES = get_args(Scope)


@dataclass(frozen=True)
class Caller:
    name: str | None
    scope: Scope
    secret: str | None = field(default=None, repr=False)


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
                return Caller(token.name, token.scope, secret)
        raise VlmfarmError(ErrorCode.UNAUTHORIZED, "The token is unknown or has been revoked.")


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


def refuse_other_sites(request: Request) -> None:
    """Host gives away a page that has pointed its own name at this machine, and Origin any other."""
    host = request.headers.get("host", "")
    name, _, port = host.rpartition(":")
    if not is_loopback(name if port.isdigit() else host):
        refusal = f"for the Host {host}"
    elif (origin := request.headers.get("origin")) not in (None, f"http://{host}"):
        refusal = f"from the Origin {origin}"
    else:
        return
    if not request.app.state.access.needs_tokens():
        raise VlmfarmError(ErrorCode.FORBIDDEN, f"Without tokens, this API takes no request {refusal}.")


def _requires(scope: Scope) -> Any:
    def caller(
        request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
    ) -> Caller:
        found: Caller = request.app.state.access.identify(bearer.credentials if bearer else None)
        if _SCOPES.index(found.scope) < _SCOPES.index(scope):
            raise VlmfarmError(ErrorCode.FORBIDDEN, f"This needs the scope {scope}, and the token has {found.scope}.")
        return found

    return Depends(caller)


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


CAN_READ = _requires("read")
Reader = Annotated[Caller, CAN_READ]
Submitter = Annotated[Caller, _requires("submit")]
Admin = Annotated[Caller, _requires("admin")]
Farm = Annotated[Services, Depends(_services)]
