"""Sends the webhooks and registry updates that wait in the outbox. Any number of processes may do so at once."""

import logging
import threading
from functools import partial

from vlmfarm_core.registry_settings import MLFLOW
from vlmfarm_services.chores import OneAtATime, repeat
from vlmfarm_services.registries.mlflow_push import MlflowRegistry
from vlmfarm_services.registries.target import DeliveryError, Target
from vlmfarm_services.registries.webhook import Webhook
from vlmfarm_services.services import Services
from vlmfarm_storage.records import deliveries, leases
from vlmfarm_storage.records.deliveries import Claim
from vlmfarm_storage.records.transitions import storable

log = logging.getLogger(__name__)
_LONGEST_DETAIL = 1000


class OutboxSender:
    def __init__(self, services: Services) -> None:
        self._database, self._settings = services.database, services.settings
        self._targets: dict[str, Target] = {name: Webhook(*hook) for name, hook in self._settings.webhooks.items()}
        if self._settings.mlflow_url:
            self._targets[MLFLOW] = MlflowRegistry(self._settings)
        self._senders = {name: OneAtATime(partial(self._deliver_due, name)) for name in self._targets}

    def deliver(self, target: str) -> None:
        """Sends what is due. A target that is down holds up no other, and one that this process lacks is left alone."""
        if sender := self._senders.get(target):
            sender()

    def _deliver_due(self, name: str) -> None:
        while claim := deliveries.claim(self._database, name, self._settings.lease_seconds):
            self._try(name, claim)

    def _try(self, name: str, claim: Claim) -> None:
        renew = partial(deliveries.renew, self._database, claim, self._settings.lease_seconds)
        repeat(renew, self._settings.lease_seconds / 3, done := threading.Event())
        try:
            answer = self._targets[name].deliver(claim, renew)
        except Exception as error:
            known = isinstance(error, DeliveryError)
            log.warning("not delivered to %s: %s", name, error, exc_info=not known, extra={"job_id": claim.job_id})
            self._postpone(claim, error if isinstance(error, DeliveryError) else DeliveryError(repr(error)))
        else:
            deliveries.settle(self._database, claim, "delivered", answer)
        finally:
            done.set()

    def _postpone(self, claim: Claim, error: DeliveryError) -> None:
        delay = leases.back_off(self._settings, claim.attempt, error.wait_seconds)
        given_up = error.final or claim.attempt >= self._settings.max_delivery_attempts
        detail = storable(str(error))[:_LONGEST_DETAIL]
        deliveries.settle(self._database, claim, "failed" if given_up else "pending", detail, delay)
