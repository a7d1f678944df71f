"""Renews an attempt's lease, and carries its progress and log to the database."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.progress import Notice, Progress
from vlmfarm_services.services import Services
from vlmfarm_storage.records import attempts
from vlmfarm_storage.records.attempts import Lease
from vlmfarm_storage.records.leases import LeaseLostError

log = logging.getLogger(__name__)
MAX_LOG_CHARACTERS = 4_000_000


class Heartbeat:
    def __init__(self, services: Services, lease: Lease, on_loss: Callable[[LeaseLostError], None]) -> None:
        self._services = services
        self._lease = lease
        self._on_loss = on_loss
        self._events: list[Progress | Notice] = []
        self._lines: list[str] = []
        self._log_room = MAX_LOG_CHARACTERS
        self._buffers = threading.Lock()
        self._sending = threading.Lock()
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat_until_stopped, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def add_event(self, event: Progress | Notice) -> None:
        """Of a stage's progress between two beats, the latest is kept."""
        with self._buffers:
            last = self._events[-1] if self._events else None
            if isinstance(event, Progress) and isinstance(last, Progress) and last.stage == event.stage:
                self._events.pop()
            self._events.append(event)

    def add_log(self, line: str) -> None:
        with self._buffers:
            if self._log_room > 0:
                self._log_room -= len(line)
                self._lines.append(line if self._log_room > 0 else "[The rest of this attempt's log is left out.]\n")

    def beat(self) -> None:
        with self._sending:
            with self._buffers:
                events, lines, self._events, self._lines = self._events, self._lines, [], []
            try:
                attempts.heartbeat(
                    self._services.database, self._services.settings, self._lease, events, "".join(lines)
                )
            except VlmfarmError:
                with self._buffers:
                    self._events[:0], self._lines[:0] = events, lines
                raise

    def _beat_until_stopped(self) -> None:
        while not self._stop.wait(min(1, self._services.settings.lease_seconds / 4)):
            try:
                self.beat()
            except LeaseLostError as error:
                self._on_loss(error)
                return
            except Exception as error:  # the job goes on: only the database can say that the lease is lost
                log.warning("No heartbeat: %s", error, extra={"job_id": self._lease.job_id})
