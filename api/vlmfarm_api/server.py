"""Runs the API, alone or with a worker."""

import logging
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import uvicorn

from vlmfarm_api.access import is_loopback
from vlmfarm_api.app import create_app
from vlmfarm_api.connections import ACCEPTED_AT_ONCE, LimitedProtocol, Listener, Turnstile, connection_limit
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.logs import configure_logs
from vlmfarm_core.settings import Settings
from vlmfarm_core.telemetry import opt_out_of_telemetry
from vlmfarm_services.chores import stop_on_signals
from vlmfarm_services.reconciler import Reconciler
from vlmfarm_services.services import Services

log = logging.getLogger(__name__)


def run_api(
    settings: Settings,
    host: str = "127.0.0.1",
    port: int = 8000,
    worker: Callable[[Services], AbstractContextManager[object]] | None = None,
) -> None:
    """With a `worker` in the same process it is a whole farm, and migrates its database."""
    opt_out_of_telemetry()
    configure_logs(settings)
    settings.max_connections = connection_limit(settings.max_connections)
    services = Services(settings, is_whole_farm=worker is not None)
    if worker:
        services.database.migrate()
    services.prepare()
    app = create_app(services)
    if not is_loopback(host) and not app.state.access.needs_tokens():
        remedy = "run `vlmfarm token create`, or set VLMFARM_ADMIN_TOKEN"
        raise VlmfarmError(ErrorCode.FORBIDDEN, f"The API will not listen on {host} without a token: {remedy}.")
    protocol: Any = partial(LimitedProtocol, settings.max_connections)
    config = uvicorn.Config(
        Turnstile(app),
        http=protocol,
        ws="none",
        backlog=ACCEPTED_AT_ONCE,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    with _listen(host, port) as listener:
        stop = stop_on_signals()  # uvicorn passes each signal on to this once it has shut down
        if not worker:  # which has its own
            Reconciler(services).start(stop)
        with worker(services) if worker else nullcontext():
            log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, listener.getsockname()[1])
            if not stop.is_set():
                uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        bound = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"Cannot listen on {host}, port {port}: {error}") from error
    listener = Listener(fileno=bound.detach())
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
