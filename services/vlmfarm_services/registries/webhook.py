"""Sends webhooks, signed to the Standard Webhooks specification."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

import httpx
import standardwebhooks

from vlmfarm_services.registries.target import TIMEOUT_SECONDS, DeliveryError
from vlmfarm_storage.records.deliveries import Claim


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    key: bytes = field(repr=False)
    client: httpx.Client = field(default_factory=lambda: httpx.Client(timeout=TIMEOUT_SECONDS))

    def deliver(self, claim: Claim, still_claimed: Callable[[], bool]) -> str:
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": claim.delivery_id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(self.key).sign(claim.delivery_id, now, claim.body),
        }
        try:
            # No redirect is followed, and the answer's body is never read.
            with self.client.stream("POST", self.url, content=claim.body, headers=headers) as answer:
                status = f"HTTP {answer.status_code}"
        except httpx.HTTPError as error:
            raise DeliveryError(f"No answer: {str(error) or type(error).__name__}") from error
        if not answer.is_success:
            pause = answer.headers.get("retry-after", "")
            gone = answer.status_code == httpx.codes.GONE
            raise DeliveryError(status, final=gone, wait_seconds=float(pause) if pause.isdecimal() else 0)
        return status
