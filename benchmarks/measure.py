"""Runs a command, and measures its time and the memory of all its processes."""

import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    resident: int
    """The peak of the largest process, mapped files included."""
    anonymous: int
    """The peak over all processes together of memory that no file backs, sampled five times a second."""


def measure(command: list[str | Path], log: Path, environment: dict[str, str]) -> Usage:
    start, anonymous = time.monotonic(), 0
    with log.open("w") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                parts = [part.memory_info() for part in (process, *process.children(recursive=True))]
                anonymous = max(anonymous, sum(part.rss - part.shared for part in parts))
            time.sleep(0.2)
    _, status, usage = ended
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed; see {log}")
    return Usage(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, anonymous)
