"""Sends webhooks, signed to the Standard Webhooks specification."""

import base64
import hmac
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import httpx

from vlmfarm_storage.records.deliveries import Claim
from vlmfarm_workers.registries.target import TIMEOUT_SECONDS, DeliveryError


def signature(key: bytes, message_id: str, timestamp: str, body: bytes) -> str:
    """MLflow signs its own webhooks in the same way."""
    digest = hmac.digest(key, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    key: bytes = field(repr=False)
    client: httpx.Client = field(default_factory=lambda: httpx.Client(timeout=TIMEOUT_SECONDS))

    def deliver(self, claim: Claim, still_claimed: Callable[[], bool]) -> str:
        body, timestamp = claim.body.encode(), str(int(time.time()))
        headers = {
            "content-type": "application/json",
            "webhook-id": claim.delivery_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": signature(self.key, claim.delivery_id, timestamp, body),
        }
        try:
            # No redirect is followed, and the answer's body is never read.
            with self.client.stream("POST", self.url, content=body, headers=headers) as answer:
                status = f"HTTP {answer.status_code}"
        except httpx.HTTPError as error:
            raise DeliveryError(f"No answer: {str(error) or type(error).__name__}") from error
        if not answer.is_success:
            pause = answer.headers.get("retry-after", "")
            gone = answer.status_code == httpx.codes.GONE
            raise DeliveryError(status, final=gone, wait_seconds=float(pause) if pause.isdecimal() else 0)
        return status
