"""What the outbox sender asks of a webhook or a registry."""

from collections.abc import Callable
from typing import Protocol

from vlmfarm_storage.records.deliveries import Claim

TIMEOUT_SECONDS = 20


class DeliveryError(Exception):
    """`final` if trying again cannot help; `wait_seconds` is the least pause before the next try."""

    def __init__(self, message: str, final: bool = False, wait_seconds: float = 0) -> None:
        super().__init__(message)
        self.final = final
        self.wait_seconds = wait_seconds


class Target(Protocol):
    def deliver(self, claim: Claim, still_claimed: Callable[[], bool]) -> str:
        """Gives the answer, in words. It may be called again for what it has already delivered."""
