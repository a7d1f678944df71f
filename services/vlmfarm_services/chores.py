"""Work that a process does in the background."""

import logging
import signal
import threading
import time
from collections.abc import Callable

from vlmfarm_core.errors import VlmfarmError

log = logging.getLogger(__name__)
_QUIET_SECONDS = 30
_logged: dict[str, float] = {}


def stop_on_signals() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a new thread: a handler may interrupt one that holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


def logging_failures(chore: Callable[[], object]) -> None:
    """An outage fails every chore, so one message is not logged again for a while."""
    global _logged
    try:
        chore()
    except Exception as error:
        _logged = {message: when for message, when in _logged.items() if time.monotonic() - when < _QUIET_SECONDS}
        if str(error) not in _logged:
            _logged = _logged | {str(error): time.monotonic()}
            log.warning("%s", error, exc_info=not isinstance(error, VlmfarmError))


def in_background(chore: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=logging_failures, args=(chore,), daemon=True)
    thread.start()
    return thread


def repeat(chore: Callable[[], object], seconds: float, stop: threading.Event) -> threading.Thread:
    """Each chore has a thread, so that one which waits on a service holds up no other. No failure ends it."""

    def run() -> None:
        while not stop.is_set():
            logging_failures(chore)
            stop.wait(seconds)

    return in_background(run)


class OneAtATime:
    """A call during a run returns at once, and causes one more run. So a chore that hangs holds only one thread."""

    def __init__(self, chore: Callable[[], object]) -> None:
        self._chore = chore
        self._wanted = threading.Event()
        self._running = threading.Lock()

    def __call__(self) -> None:
        self._wanted.set()
        while self._wanted.is_set() and self._running.acquire(blocking=False):
            try:
                self._wanted.clear()
                self._chore()
            finally:
                self._running.release()
