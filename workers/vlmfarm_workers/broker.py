"""Celery. A message names no job: it only says that there is work, and the database says which."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from urllib.parse import parse_qsl, urlencode

from celery import Celery
from celery.worker import state
from kombu.transport.sqlalchemy import Transport as SqlTransport
from sqlalchemy.exc import SQLAlchemyError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.redaction import redact
from vlmfarm_core.settings import Settings
from vlmfarm_storage.objects.folder import disk_errors

log = logging.getLogger(__name__)
TASK = "vlmfarm.work"

SqlTransport.polling_interval = 0.2  # it has no option for this, and would wait a second


class Broker:
    def __init__(self, settings: Settings) -> None:
        self._app = _celery_app(settings)
        try:
            self._transport = self._app.connection_for_write().transport.driver_type
        except (ValueError, KeyError, ImportError):  # their messages may quote the password
            message = "VLMFARM_BROKER_URL must look like redis://:password@host:6379/0, its password percent-encoded."
            raise VlmfarmError(ErrorCode.INVALID_REQUEST, message) from None
        self._unsent: SimpleQueue[None] = SimpleQueue()
        self._sender: threading.Thread | None = None
        self._consumer: threading.Thread | None = None
        self._lock = threading.Lock()

    def announce_work(self) -> None:
        """Never waits or fails. If the message is lost, idle workers find the job in the database."""
        self._unsent.put(None)
        with self._lock:
            if self._sender is None:
                self._sender = threading.Thread(target=self._send_forever, daemon=True)
                self._sender.start()

    def start_consuming(self, work: Callable[[], None], name: str, slots: int) -> None:
        """Runs a Celery worker in a thread. Its pool is of threads too: the engine is what needs a process."""

        @self._app.task(name=TASK, shared=False)  # type: ignore[untyped-decorator]
        def task() -> None:
            work()

        if self._transport == "sql":  # it keeps every message that it has delivered, and reads past them at each poll
            with suppress(SQLAlchemyError):
                self._app.control.purge()
        self._app.set_default()  # where the pool's threads look the task up
        worker = self._app.WorkController(
            hostname=name,
            pool_cls="threads",
            concurrency=slots,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        self._consumer = threading.Thread(target=worker.start, daemon=True)
        self._consumer.start()

    def stop_consuming(self, patience: float) -> None:
        state.should_stop = 0  # Celery's exit code, as its own SIGTERM handler sets it
        if self._consumer:
            self._consumer.join(patience)

    def check(self) -> None:
        try:
            with self._app.connection_for_write() as connection:
                connection.ensure_connection(max_retries=0)
                connection.default_channel.queue_declare(self._app.conf.task_default_queue)
        except Exception as error:  # each transport has errors of its own
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot use the broker: {redact(str(error))}") from error

    def _send_forever(self) -> None:
        while True:
            self._unsent.get()
            try:
                self._app.send_task(TASK, retry_policy={"max_retries": 1})
            except Exception as error:
                log.warning("Cannot use the broker: %s", error)
                self._drop_unsent()

    def _drop_unsent(self) -> None:
        while not self._unsent.empty():
            self._unsent.get()


def _celery_app(settings: Settings) -> Celery:
    app = Celery("vlmfarm", set_as_current=False)
    app.conf.update(
        broker_url=";".join(map(_with_certificate_checks, settings.broker_url.split(";"))),
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue="vlmfarm",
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
        }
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
