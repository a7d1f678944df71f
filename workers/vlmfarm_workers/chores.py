"""Work that a process repeats for as long as it lives."""

import logging
import signal
import threading
from collections.abc import Callable

from vlmfarm_core.errors import VlmfarmError

log = logging.getLogger(__name__)


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a new thread: a handler may interrupt one that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def repeat(chore: Callable[[], object], seconds: float, stop: threading.Event) -> threading.Thread:
    """Each chore has a thread, so that one which waits on a service holds up no other. No failure ends it."""

    def run() -> None:
        last_failure = None
        while not stop.is_set():
            try:
                chore()
                last_failure = None
            except Exception as error:
                if str(error) != last_failure:
                    log.warning("%s", error, exc_info=not isinstance(error, VlmfarmError))
                last_failure = str(error)
            stop.wait(seconds)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
