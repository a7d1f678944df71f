"""What needs a timer: leases, deadlines and retention, and work whose message was lost. Every process runs one."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_services.chores import OneAtATime, in_background, repeat
from vlmfarm_services.registries.outbox import OutboxSender
from vlmfarm_services.services import Services
from vlmfarm_storage.records import attempts, retention

_PASS_SECONDS = 1
_PASSES_TO_A_RECOVERY = 5
_LEASES_TO_A_RETENTION = 2


class Reconciler:
    def __init__(self, services: Services) -> None:
        self.outbox = OutboxSender(services)
        self.sweep = OneAtATime(services.sweep)
        self._services = services
        self._leases_count_from = 0.0
        self._passes = 0

    def start(self, stop: threading.Event, worker_tasks: Sequence[Callable[[], None]] = ()) -> None:
        """`worker_tasks` look in the database for what a lost message would have brought."""
        repeat(self.expire, _PASS_SECONDS, stop)
        repeat(partial(self._recover, worker_tasks), _PASS_SECONDS, stop)
        repeat(self.apply_retention, _LEASES_TO_A_RETENTION * self._services.settings.lease_seconds, stop)

    def expire(self) -> None:
        database, settings = self._services.database, self._services.settings
        try:
            attempts.expire_deadlines(database)
            if time.monotonic() >= self._leases_count_from:
                attempts.expire_leases(database, settings)
        except VlmfarmError:
            # While the database is away no worker can renew a lease, so give them time once it is back.
            self._leases_count_from = time.monotonic() + settings.lease_seconds
            raise

    def apply_retention(self) -> None:
        database, settings = self._services.database, self._services.settings
        retention.expire_jobs(database, settings)
        retention.expire_uploads(database, settings)
        database.keep_reserve()

    def _recover(self, worker_tasks: Sequence[Callable[[], None]]) -> None:
        is_cut_off = bool(worker_tasks) and not self._services.broker.is_consuming
        if is_cut_off or self._passes % _PASSES_TO_A_RECOVERY == 0:
            deliveries = [partial(self.outbox.deliver, target) for target in self._services.settings.delivery_targets]
            tasks: list[Callable[[], None]] = [self.sweep, *deliveries, *worker_tasks]
            for task in tasks:
                in_background(task)
        self._passes += 1
