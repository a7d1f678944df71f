"""The engine in a process group of its own, which cannot outlive the worker."""

import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil
from pydantic import TypeAdapter, ValidationError

from vlmfarm_core.processes import ProcessGroup
from vlmfarm_core.progress import EngineEvent
from vlmfarm_workers.slots import CpuShare

_EVENT: TypeAdapter[EngineEvent] = TypeAdapter(EngineEvent)
_LONGEST_LINE = 256 * 1024
_FARM_SECRET = re.compile(r"VLMFARM_((DATABASE|BROKER|MLFLOW|WEBHOOK)_URLS?|.*TOKEN|.*SECRET.*)", re.IGNORECASE)


class EngineProcess:
    def __init__(self, command: list[str], share: CpuShare, log: Callable[[str], None]) -> None:
        self.last_log_line = ""
        self._log = log
        self._group = ProcessGroup()
        try:
            self._engine = self._start(command, share)
        except BaseException:
            self._group.close()
            raise
        with suppress(OSError):  # when memory runs out, the kernel is to take the engine and leave the worker
            Path(f"/proc/{self._engine.pid}/oom_score_adj").write_text("1000")
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._copy_log, self.wait)]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        for thread in self._threads:
            thread.join()
        self._engine.communicate()  # closes its pipes

    def events(self) -> Iterator[EngineEvent]:
        assert self._engine.stdout
        while line := self._engine.stdout.readline(_LONGEST_LINE):
            try:
                yield _EVENT.validate_json(line)
            except ValidationError:
                self._log(line)

    def wait(self) -> int:
        """Gives the engine's exit status, and ends the children that it left."""
        status = self._engine.wait()
        self.kill()
        return status

    def kill(self) -> None:
        self._group.close()

    def activity(self) -> object:
        """Changes whenever the engine or a child of it computes, reads or writes."""
        return self._of_each_process(lambda process: (process.cpu_times(), process.io_counters()))

    def memory(self) -> int:
        return sum(self._of_each_process(lambda process: (used := process.memory_info()).rss - used.shared))

    def _of_each_process[Figure](self, measure: Callable[[psutil.Process], Figure]) -> list[Figure]:
        figures = []
        with suppress(psutil.Error):
            for process in ((engine := psutil.Process(self._engine.pid)), *engine.children(recursive=True)):
                with suppress(psutil.Error):
                    figures.append(measure(process))
        return figures

    def _start(self, command: list[str], share: CpuShare) -> subprocess.Popen[str]:
        environment = {name: value for name, value in os.environ.items() if not _FARM_SECRET.fullmatch(name)}
        own_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, share.cpus)  # of this thread alone; the child inherits it
        try:
            return self._group.start(
                command,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                env=environment | {"OMP_NUM_THREADS": str(share.threads)},
            )
        finally:
            os.sched_setaffinity(0, own_cpus)

    def _copy_log(self) -> None:
        assert self._engine.stderr
        while line := self._engine.stderr.readline(_LONGEST_LINE):
            self.last_log_line = line.strip() or self.last_log_line
            self._log(line)
