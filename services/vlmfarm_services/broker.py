"""Celery, which carries the work. The database owns every job's state, so a message may be lost or come twice."""

import logging
import sched
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode

import celery.events  # noqa: F401 - Left to Celery, the sender's and the worker's threads can deadlock importing it.
from celery import Celery
from celery.concurrency.base import BasePool, apply_target
from celery.worker import state
from kombu import Queue
from kombu.asynchronous import set_event_loop
from kombu.transport.sqlalchemy import Transport as SqlTransport
from sqlalchemy.exc import SQLAlchemyError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.redaction import redact
from vlmfarm_core.settings import Settings
from vlmfarm_services.chores import logging_failures
from vlmfarm_storage.messages import Task, TaskMessage
from vlmfarm_storage.objects.folder import disk_errors

log = logging.getLogger(__name__)
_SHARED_QUEUE = "vlmfarm"
_OWN_QUEUE_SECONDS = 3600
"""Redis forgets a dead worker's queue after this."""
_PAUSE_AFTER_FAILURE = 1

SqlTransport.polling_interval = 0.1  # it has no option for this, and would wait a second


class _DaemonPool(BasePool):  # type: ignore[misc]
    """A thread for each task. In Celery's own pool, one that hangs on a source would keep the process from exiting."""

    signal_safe = False

    def on_apply(self, target: Any, args: Any, kwargs: Any, callback: Any, accept_callback: Any, **_: Any) -> None:
        threading.Thread(
            target=apply_target, args=(target, args, kwargs, callback, accept_callback), daemon=True
        ).start()


class Broker:
    def __init__(self, settings: Settings) -> None:
        self._app = _celery_app(settings)
        try:
            self._transport = self._app.connection_for_write().transport.driver_type
        except ValueError, KeyError, ImportError:  # their messages may quote the password
            message = "VLMFARM_BROKER_URL must look like redis://:password@host:6379/0, its password percent-encoded."
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, message) from None
        self._unsent = sched.scheduler(time.monotonic)
        self._has_unsent = threading.Event()
        self._paused_until = 0.0
        self._sender: threading.Thread | None = None
        self._consumer: threading.Thread | None = None
        self._worker: Any = None
        self._lock = threading.Lock()

    @property
    def is_consuming(self) -> bool:
        """False before `start_consuming`, and while the connection is down."""
        return (worker := self._worker) is not None and worker.consumer.connection is not None

    def send(self, message: TaskMessage) -> None:
        """Never waits or fails. A delay is kept here, since a worker would hold a message with an ETA as its own."""
        self._unsent.enter(message.delay, 0, self._send_now, (message,))
        self._has_unsent.set()
        with self._lock:
            if self._sender is None:
                self._sender = threading.Thread(target=self._send_forever, daemon=True)
                self._sender.start()

    def start_consuming(self, tasks: Mapping[Task, Callable[..., None]], worker_id: str, threads: int) -> None:
        """Runs a Celery worker in a thread, on the shared queue and on one of its own."""
        for name, task in tasks.items():
            self._app.task(name=name.value, shared=False, typing=False)(_as_function(task))
        self._app.amqp.queues.select_add(self._queue_of(worker_id))
        if self._transport == "sql":  # it keeps every message that it has delivered, and reads past them at each poll
            with suppress(SQLAlchemyError):
                self._app.control.purge()
        self._app.set_default()  # where the pool's threads look a task up
        self._consumer = threading.Thread(target=self._consume_until_stopped, args=(worker_id, threads), daemon=True)
        self._consumer.start()

    def stop_consuming(self, patience: float) -> None:
        state.should_stop = 0  # Celery's exit code, as its own SIGTERM handler sets it
        if self._consumer:
            self._consumer.join(patience)

    def check(self) -> None:
        try:
            with self._app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                connection.default_channel.queue_declare(_SHARED_QUEUE)
        except Exception as error:  # each transport has errors of its own
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot use the broker: {redact(str(error))}") from error

    def _consume_until_stopped(self, worker_id: str, threads: int) -> None:
        """Celery's worker can end on its own, as when it acknowledges a task on a connection that has been lost."""
        while state.should_stop is None:
            set_event_loop(None)
            self._worker = self._app.WorkController(
                hostname=worker_id,
                pool_cls=_DaemonPool,
                concurrency=threads,
                without_gossip=True,
                without_heartbeat=True,
                without_mingle=True,
            )
            logging_failures(self._worker.start)
            self._worker = None
            if state.should_stop is None:
                time.sleep(_PAUSE_AFTER_FAILURE)

    def _send_forever(self) -> None:
        while True:
            self._has_unsent.wait(self._unsent.run(blocking=False))
            self._has_unsent.clear()

    def _send_now(self, message: TaskMessage) -> None:
        if time.monotonic() < self._paused_until:
            return
        try:
            self._app.send_task(
                message.task.value,
                args=[message.subject] if message.subject else [],
                queue=self._queue_of(message.worker) if message.worker else _SHARED_QUEUE,
                retry_policy={"max_retries": 1},
            )
        except Exception as error:
            log.warning("Cannot use the broker: %s", error)
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAILURE

    def _queue_of(self, worker_id: str) -> Queue:
        name = f"{_SHARED_QUEUE}.{worker_id}"
        return Queue(name, self._app.amqp.default_exchange, routing_key=name, expires=_OWN_QUEUE_SECONDS)


def _as_function(task: Callable[..., None]) -> Callable[..., None]:
    """Celery takes no method."""

    def run(*subject: str) -> None:
        logging_failures(partial(task, *subject))

    return run


def _celery_app(settings: Settings) -> Celery:
    if settings.broker_url.startswith("sentinel") and "?master_name=" not in settings.broker_url:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "A sentinel:// VLMFARM_BROKER_URL must end in ?master_name=NAME.")
    app = Celery("vlmfarm", set_as_current=False)
    url, _, master_name = settings.broker_url.partition("?master_name=")  # kombu takes it only as an option
    app.conf.update(
        broker_url=";".join(map(_with_certificate_checks, url.split(";"))),
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue=_SHARED_QUEUE,
        task_acks_late=True,
        task_ignore_result=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    if settings.broker_url.startswith(("redis", "sentinel")):
        app.conf.worker_disable_prefetch = True
        app.conf.broker_transport_options = {
            "visibility_timeout": settings.visibility_timeout_seconds,
            "socket_timeout": 5,
            "socket_connect_timeout": 2,
            "socket_keepalive": True,
        } | ({"master_name": master_name} if master_name else {})
    elif settings.broker_url.startswith("sqla+sqlite"):
        with disk_errors(settings.data_dir):
            settings.data_dir.mkdir(parents=True, exist_ok=True)
    return app


def _with_certificate_checks(url: str) -> str:
    """kombu trusts any server of `rediss://` unless it is told not to. Options in the address still win."""
    if not url.lower().startswith("rediss://"):
        return url
    address, _, query = url.partition("?")
    options = {"ssl_cert_reqs": "required"} | dict(parse_qsl(query))
    checks_name = options["ssl_cert_reqs"] not in ("none", "CERT_NONE")
    return f"{address}?{urlencode({'ssl_check_hostname': checks_name} | options)}"
