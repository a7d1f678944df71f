"""A worker: takes the jobs that fit it, as many at once as it has slots."""

import logging
import secrets
import socket
import threading
from contextlib import suppress
from typing import Self

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.logs import configure_logs
from vlmfarm_core.settings import Settings
from vlmfarm_core.telemetry import opt_out_of_telemetry
from vlmfarm_engine.system.hardware import cpu_name, engine_threads, instruction_sets, numa_nodes
from vlmfarm_storage.records import attempts, waiting, workers
from vlmfarm_storage.records.attempts import Lease, LeaseLostError
from vlmfarm_storage.tables import JobRow
from vlmfarm_workers.attempt import Attempt, DrainedError, compression_spec
from vlmfarm_workers.chores import repeat, stop_on_signals
from vlmfarm_workers.estimate import estimate_job
from vlmfarm_workers.machine import Machine
from vlmfarm_workers.reconciler import Reconciler
from vlmfarm_workers.services import Services
from vlmfarm_workers.slots import Slot, Slots, divide_cores
from vlmfarm_workers.workspace import Workspace

log = logging.getLogger(__name__)
_LOOK_SECONDS = 1
_DRAIN_SECONDS = 5


def run_worker(settings: Settings) -> None:
    """Works until SIGTERM or Ctrl-C, and then hands its jobs back."""
    opt_out_of_telemetry()
    configure_logs(settings)
    services = Services(settings)
    services.prepare()
    stop = stop_on_signals()
    with WorkerNode(services):
        Reconciler(services).start(stop)
        while not stop.wait(1):  # a signal that another thread takes does not wake this one
            services.refuse_other_store()  # if an outage kept that from being known at the start


class WorkerNode:
    def __init__(self, services: Services) -> None:
        self.id = f"{socket.gethostname()}-{secrets.token_hex(3)}"
        self._services = services
        self._database, self._settings = services.database, services.settings
        cores = engine_threads()
        shares = divide_cores(numa_nodes(), cores, self._settings.worker_slots)
        self._slots = Slots(shares, int(self._settings.worker_memory or Machine().memory()))
        self._facts = {
            "host": socket.gethostname(),
            "cpu": cpu_name(),
            "instruction_sets": instruction_sets(),
            "cores": cores,
            "memory": self._slots.memory,
            "slots": self._slots.count,
        }
        self._workspace = Workspace(self._settings, self.id)
        self._attempts: set[Attempt] = set()
        self._draining = threading.Event()

    def __enter__(self) -> Self:
        self._services.broker.start_consuming(self._answer_message, self.id, self._slots.count)
        self._reporter = repeat(self._report, self._settings.lease_seconds / 6, self._draining)
        # No message comes for a job whose back-off is over, or whose message was lost or went to a smaller worker.
        for chore in (*[self._work] * self._slots.count, self._size_waiting_jobs):
            repeat(chore, _LOOK_SECONDS, self._draining)
        log.info("Worker %s has %d slots and %.1f GB.", self.id, self._slots.count, self._slots.memory / 1e9)
        return self

    def __exit__(self, *_: object) -> None:
        self._draining.set()
        for attempt in self._attempts.copy():
            attempt.interrupt(DrainedError())
        self._slots.wait_for_idle(_DRAIN_SECONDS)
        self._reporter.join(_DRAIN_SECONDS)
        with suppress(VlmfarmError):  # then the leases run out instead
            for attempt in self._attempts.copy():  # stuck on the store
                with suppress(LeaseLostError):
                    attempts.hand_back(self._database, attempt.lease)
            workers.forget(self._database, self.id)
        self._services.broker.stop_consuming(patience=1)
        self._workspace.remove()

    def _answer_message(self) -> None:
        if not self._slots.wait_for_free(timeout=0):
            # Busy with a job that no message brought: pass this one on, and take no more until there is room.
            self._services.broker.announce_work()
            self._slots.wait_for_free()
        try:
            self._work()
        except VlmfarmError as error:
            log.warning("%s", error)

    def _work(self) -> None:
        """Runs jobs until none fits. One that needs the others' room waits for it, and is not overtaken."""
        while not self._draining.is_set() and self._slots.wait_for_free(timeout=0):
            self._services.confirm_store()
            disk = self._workspace.disk()
            if (job := waiting.next_that_fits(self._database, self._slots.memory, disk)) is None:
                return
            if job.memory is None or job.disk is None:
                self._size(job)
                continue
            with self._slots.reserve(job.memory, job.disk, disk) as slot:
                if slot is None or self._draining.is_set():
                    return
                if lease := attempts.claim(self._database, self._settings, job.id, self.id, job.memory):
                    self._run(lease, slot, disk)

    def _run(self, lease: Lease, slot: Slot, disk: int) -> None:
        folder = self._workspace.folder / f"{lease.job_id}-{lease.attempt}"
        cache_limit = min(int(self._settings.cache_limit), max(0, disk - self._slots.reserved_disk))
        attempt = Attempt(self._services, lease, slot, folder, self._slots.memory, cache_limit)
        self._attempts.add(attempt)
        try:
            if self._draining.is_set():
                attempt.interrupt(DrainedError())
            attempt.run()
        finally:
            self._attempts.remove(attempt)
        self._workspace.measure_cache()

    def _size_waiting_jobs(self) -> None:
        """Even while busy, so that a job which fits no worker says so."""
        while not self._draining.is_set() and (job := waiting.next_without_size(self._database)):
            self._size(job)

    def _size(self, job: JobRow) -> None:
        try:
            estimate = estimate_job(compression_spec(job.spec), self._services)
        except Exception as error:  # no config, however odd, may block the queue
            log.info("no estimate: %s", error, extra={"job_id": job.id})
            estimate = None
        waiting.set_size(self._database, job.id, estimate)

    def _report(self) -> None:
        lease_seconds = self._settings.lease_seconds
        workers.report(self._database, self.id, lease_seconds, disk=self._workspace.disk(), **self._facts)
        for dead_worker in self._workspace.clear_dead_workers():
            attempts.expire_leases(self._database, self._settings, dead_worker)
            workers.forget(self._database, dead_worker)
