"""Keeps a child process from outliving its parent."""

import os
import signal
import sys
import threading


def end_with_parent(ending: signal.Signals = signal.SIGKILL) -> None:
    """The parent must hold a pipe to our standard input, and write nothing. The kernel closes it however it ends."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), ending)

    threading.Thread(target=wait, daemon=True).start()
