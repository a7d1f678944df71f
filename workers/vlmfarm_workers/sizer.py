"""Estimates queued jobs, and offers each to the workers that have room for it."""

import logging
import threading
from collections import Counter

from vlmfarm_core.errors import VlmfarmError, is_outage
from vlmfarm_core.jobs import Estimate
from vlmfarm_services.chores import in_background
from vlmfarm_services.estimate import estimate_job
from vlmfarm_services.services import Services
from vlmfarm_storage.messages import Task, TaskMessage
from vlmfarm_storage.records import waiting, workers
from vlmfarm_storage.tables import JobRow
from vlmfarm_workers.attempt import compression_spec

log = logging.getLogger(__name__)
_AT_ONCE_OF_A_KIND = 8
_OFFERS = 2
"""A job is offered to two workers, since one may just have died."""
MOST_AT_ONCE = 4 * _AT_ONCE_OF_A_KIND


class Sizer:
    """A source that never answers holds one thread. All of the hub, S3, folders or uploads hold only their share."""

    def __init__(self, services: Services, stop: threading.Event) -> None:
        self._services, self._stop = services, stop
        self._database, self._settings = services.database, services.settings
        self._kinds_by_model: dict[str, str] = {}
        self._has_backlog = False
        """Whether a job may be waiting that no message will bring."""
        self._claiming = threading.Lock()

    def size(self, job_id: str) -> None:
        """If its source is busy, the thread that has the source takes this job next."""
        if job := self._claim(job_id):
            self._size_from(job)
        else:
            self._offer(job_id)

    def size_waiting(self) -> None:
        """Without a message, in as many threads as there are sources to read."""
        if job := self._claim():
            in_background(self.size_waiting)
            self._size_from(job)

    def _size_from(self, job: JobRow | None) -> None:
        while job:
            try:
                self._size(job)
            finally:
                with self._claiming:
                    del self._kinds_by_model[job.model]
            job = self._claim() if self._has_backlog else None

    def _claim(self, job_id: str | None = None) -> JobRow | None:
        if self._stop.is_set():
            return None
        with self._claiming:
            busy = self._kinds_by_model
            full = [kind for kind, count in Counter(busy.values()).items() if count >= _AT_ONCE_OF_A_KIND]
            claimed = waiting.claim_for_sizing(self._database, self._settings, job_id, list(busy), full)
            if claimed is None:
                self._has_backlog = bool(busy) or (self._has_backlog and job_id is not None)
                return None
            self._has_backlog |= job_id is None
            job, kind = claimed
            busy[job.model] = kind
            return job

    def _size(self, job: JobRow) -> None:
        try:
            estimate = self._estimate(job)
        except VlmfarmError as outage:
            waiting.postpone_sizing(self._database, self._settings, job.id, outage)
        else:
            waiting.set_size(self._database, job.id, estimate)
            self._offer(job.id)

    def _estimate(self, job: JobRow) -> Estimate | None:
        """Raises only an outage. Another error must come twice to be believed, and the engine then names it."""
        for _ in range(2):
            try:
                return estimate_job(compression_spec(job.spec), self._services.of_team(job.team))
            except Exception as error:  # no config, however odd, may block the queue
                if is_outage(error):
                    raise
                log.info("no estimate: %s", error, extra={"job_id": job.id})
        return None

    def _offer(self, job_id: str) -> None:
        """Busy workers are not told: each asks for the next job when a slot comes free."""
        for worker in workers.with_room_for(self._database, job_id)[:_OFFERS]:
            self._services.broker.send(TaskMessage(Task.COMPRESS, job_id, worker=worker))
