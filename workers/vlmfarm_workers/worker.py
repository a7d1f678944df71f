"""A worker: runs Celery's tasks, and takes the jobs that fit it, as many at once as it has slots."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Self

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.logs import configure_logs
from vlmfarm_core.settings import Settings
from vlmfarm_core.telemetry import opt_out_of_telemetry
from vlmfarm_engine.system.hardware import cpu_name, engine_threads, instruction_sets, numa_nodes
from vlmfarm_services.chores import in_background, repeat, stop_on_signals
from vlmfarm_services.reconciler import Reconciler
from vlmfarm_services.services import Services
from vlmfarm_storage.messages import Task, TaskMessage
from vlmfarm_storage.records import attempts, waiting, workers
from vlmfarm_storage.records.attempts import Lease
from vlmfarm_storage.records.leases import LeaseLostError
from vlmfarm_storage.tables import JobRow
from vlmfarm_workers import sizer
from vlmfarm_workers.attempt import Attempt, DrainedError
from vlmfarm_workers.cache_cleaner import CacheCleaner
from vlmfarm_workers.machine import Machine
from vlmfarm_workers.slots import Slot, Slots, divide_cores
from vlmfarm_workers.workspace import Workspace

log = logging.getLogger(__name__)
_DRAIN_SECONDS = 5
_MEMORY_LOOK_SECONDS = 0.2
_SPARE_THREADS = 4


def run_worker(settings: Settings) -> None:
    """Works until SIGTERM or Ctrl-C, and then hands its jobs back."""
    opt_out_of_telemetry()
    configure_logs(settings)
    services = Services(settings)
    services.prepare()
    stop = stop_on_signals()
    with WorkerNode(services):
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
        self._cache_cleaner = CacheCleaner(services)

    def __enter__(self) -> Self:
        reconciler, sizing = Reconciler(self._services), sizer.Sizer(self._services, self._draining)
        tasks: dict[Task, Callable[..., None]] = {
            Task.SIZE: sizing.size,
            Task.COMPRESS: self._compress,
            Task.DELIVER: reconciler.outbox.deliver,
            Task.SWEEP: reconciler.sweep,
        }
        # Each kind of task limits its own threads, so that none which hangs can take them all.
        threads = self._slots.count + sizer.MOST_AT_ONCE + len(self._settings.delivery_targets) + _SPARE_THREADS
        self._services.broker.start_consuming(tasks, self.id, threads)
        self._reporter = repeat(self._report, self._settings.lease_seconds / 6, self._draining)
        repeat(self._cache_cleaner.clean, self._settings.lease_seconds / 3, self._draining)
        repeat(self._forestall_oom_kill, _MEMORY_LOOK_SECONDS, self._draining)
        reconciler.start(self._draining, [sizing.size_waiting, partial(self._ask_for_next, through_broker=False)])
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

    def _compress(self, job_id: str) -> None:
        """Runs the job, or one whose turn has come before it.

        A job that needs the room of those that run here waits for it, and is not overtaken.
        """
        if self._draining.is_set() or not self._slots.has_free:
            self._pass_on(job_id)
            return
        self._services.confirm_store()
        disk, slots = self._workspace.disk(), []
        with ExitStack() as reserved:

            def reserve(job: JobRow) -> bool:
                slots.append(reserved.enter_context(self._slots.reserve(job.memory or 0, job.disk or 0, disk)))
                return slots[0] is not None

            lease = waiting.claim_next(self._database, self._settings, self.id, self._slots.memory, disk, reserve)
            if not (lease and (slot := slots[0])):
                return
            self._slots.start(slot)
            if lease.job_id != job_id:
                in_background(partial(self._pass_on, job_id))
            in_background(self._ask_for_next)
            self._run(lease, slot, disk)
        self._ask_for_next()

    def _pass_on(self, job_id: str) -> None:
        """Only once the database shows this worker as full, so that no message can go round in a circle."""
        if (free := workers.with_room_for(self._database, job_id)) and self.id not in free:
            self._services.broker.send(TaskMessage(Task.COMPRESS, job_id, worker=free[0]))

    def _ask_for_next(self, through_broker: bool = True) -> None:
        if self._draining.is_set() or not self._slots.has_free:
            return
        if job := waiting.next_that_fits(self._database, self._slots.memory, self._workspace.disk()):
            if through_broker and self._services.broker.is_consuming:
                self._services.broker.send(TaskMessage(Task.COMPRESS, job.id, worker=self.id))
            else:
                in_background(partial(self._compress, job.id))

    def _run(self, lease: Lease, slot: Slot, disk: int) -> None:
        folder = self._workspace.folder / f"{lease.job_id}-{lease.attempt}"
        cache_limit = min(int(self._settings.cache_limit), max(0, disk - self._slots.reserved_disk))
        attempt = Attempt(self._services, lease, slot, folder, self._slots.memory, cache_limit)
        self._attempts.add(attempt)
        try:
            if self._draining.is_set():
                attempt.interrupt(DrainedError())
            if not attempt.run():  # The job may have been deleted while its engine still filled the cache.
                self._cache_cleaner.look_again()
        finally:
            self._attempts.remove(attempt)
        self._workspace.measure_cache()

    def _forestall_oom_kill(self) -> None:
        """The kernel would take the worker too, and the job would be retried with no more memory than before."""
        if (running := self._attempts.copy()) and Machine().is_about_to_kill_all():
            message = f"The engine was stopped for memory, with {self._slots.memory / 1e9:.1f} GB."
            max(running, key=Attempt.memory).interrupt(VlmfarmError(ErrorCode.OUT_OF_MEMORY, message))
            time.sleep(_DRAIN_SECONDS)  # until its memory is free

    def _report(self) -> None:
        lease_seconds = self._settings.lease_seconds
        workers.report(self._database, self.id, lease_seconds, disk=self._workspace.disk(), **self._facts)
        for dead_worker in self._workspace.clear_dead_workers():
            attempts.expire_leases(self._database, self._settings, dead_worker)
            workers.forget(self._database, dead_worker)
