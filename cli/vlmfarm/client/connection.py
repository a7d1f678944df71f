"""Requests to a farm: repeated through outages, with every failure turned into a VlmfarmError."""

from collections.abc import Callable
from typing import Any

import httpx
import tenacity
from pydantic import BaseModel, ValidationError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import Problem

LOOPBACK = ("127.0.0.1", "localhost", "::1")
PASSING_STATUSES = (502, 503, 504)
_FIRST_CONTACT_SECONDS = 2


class OutageError(VlmfarmError):
    """A failure that may pass."""


def retry[Result](action: Callable[[], Result], patience: Callable[[], float]) -> Result:
    """Repeats `action` through outages, for as many seconds as `patience` gives."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OutageError),
        wait=tenacity.wait_exponential(multiplier=0.2, max=5) + tenacity.wait_random(0, 0.1),
        stop=lambda state: (state.seconds_since_start or 0) >= patience(),
        reraise=True,
    )
    return retrying(action)


class Connection:
    def __init__(self, url: str, token: str | None, patience: float) -> None:
        self.base = _parse_url(url)
        self.url = str(self.base).rstrip("/")
        self.patience = patience
        self.credentials = _credentials(token)
        self._http = httpx.Client(
            base_url=self.base,
            headers=self.credentials,
            timeout=httpx.Timeout(60, connect=5),
            trust_env=self.base.host not in LOOPBACK,  # no proxy can reach this machine's loopback
        )
        self._reached = False

    def close(self) -> None:
        self._http.close()

    def call[Answer: BaseModel](self, answer: type[Answer], method: str, path: str, **arguments: Any) -> Answer:
        response = self.request(method, path, **arguments)
        try:
            return answer.model_validate_json(response.content)
        except ValidationError:
            message = f"The answer from {self.url} is not that of this version of vlmfarm. Check VLMFARM_URL."
            raise VlmfarmError(ErrorCode.FARM_UNREACHABLE, message) from None

    def request(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        """Only for requests that are safe to repeat."""
        return retry(lambda: self._request_once(method, path, arguments), self._patience_now)

    def delete(self, path: str) -> None:
        """A 404 after a try whose answer was lost means that the try worked."""
        may_have_worked = False

        def delete_once() -> None:
            nonlocal may_have_worked
            try:
                self._request_once("DELETE", path, {})
            except OutageError:
                may_have_worked = self._reached
                raise
            except VlmfarmError as error:
                if not (may_have_worked and error.code is ErrorCode.NOT_FOUND):
                    raise

        retry(delete_once, self._patience_now)

    def _patience_now(self) -> float:
        # A farm that was there may come back. One that never was is most likely a wrong address.
        return self.patience if self._reached else min(self.patience, _FIRST_CONTACT_SECONDS)

    def _request_once(self, method: str, path: str, arguments: dict[str, Any]) -> httpx.Response:
        try:
            response = self._http.request(method, path, **arguments)
        except httpx.RequestError as error:
            self._reached |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            advice = "" if self._reached else " Start one with `vlmfarm serve`, or set VLMFARM_URL."
            message = f"No answer from a farm at {self.url} ({error or type(error).__name__}).{advice}"
            raise OutageError(ErrorCode.FARM_UNREACHABLE, message) from None
        self._reached = True
        if not response.is_success:
            raise refusal(self.url, response.status_code, response.content)
        return response


def refusal(server: str, status: int, body: bytes) -> VlmfarmError:
    kind = OutageError if status in PASSING_STATUSES else VlmfarmError
    try:
        problem = Problem.model_validate_json(body)
    except ValidationError:
        return kind(ErrorCode.FARM_UNREACHABLE, f"{server} answered HTTP {status}, and not as a farm would.")
    advice = " Set VLMFARM_TOKEN." if problem.code is ErrorCode.UNAUTHORIZED else ""
    return kind(problem.code, problem.detail + advice)


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or url.query or (url.port or 0) > 65535:
        message = "The farm's address (VLMFARM_URL) must look like http://host:8000, with no password in it."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
    return url


def _credentials(token: str | None) -> dict[str, str]:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "The token (VLMFARM_TOKEN) holds characters that no token has.")
    return {"Authorization": f"Bearer {token}"} if token else {}
