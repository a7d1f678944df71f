"""The export and NNCF's int8 pass each use one core, so they run in a child process beside calibration."""

import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path
from typing import Self

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_engine.failures import machine_failures_named
from vlmfarm_engine.process import claim_stdout, keep_freed_memory, quick_imports


class Exporter:
    """Make it early: the child then imports its libraries while the parent imports its own."""

    def __init__(self, in_child: bool) -> None:
        self._child = None
        if in_child:
            command = [sys.executable, "-P", "-m", __name__]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None

    @property
    def in_child(self) -> bool:
        return self._child is not None

    def export(self, checkpoint: Path, out_dir: Path) -> None:
        self._run("export", str(checkpoint), str(out_dir))

    def compress_parts(self, float_export: Path, out_dir: Path, weight_format: str) -> None:
        self._run("parts", str(float_export), str(out_dir), weight_format)

    def _run(self, *task: str) -> None:
        child = self._child
        if not (child and child.stdin and child.stdout):
            return _perform(*task)
        try:
            os.write(child.stdin.fileno(), json.dumps(task).encode() + b"\n")
            failure = json.loads(child.stdout.readline())
        except (BrokenPipeError, json.JSONDecodeError):
            # Nobody but the kernel's out-of-memory killer sends the child alone a SIGKILL.
            code = ErrorCode.OUT_OF_MEMORY if child.wait() == -9 else ErrorCode.EXPORT_FAILED
            raise VlmfarmError(
                code, f"The exporter ended with status {child.returncode}; the log may say why."
            ) from None
        if failure:
            raise VlmfarmError(ErrorCode(failure[0]), failure[1])
        return None


def _perform(kind: str, source: str, out_dir: str, weight_format: str = "") -> None:
    from vlmfarm_engine.compress.parts import compress_parts
    from vlmfarm_engine.export import export_float

    if kind == "export":
        export_float(Path(source), Path(out_dir))
    else:
        compress_parts(Path(source), Path(out_dir), weight_format)


def _serve() -> None:
    replies = claim_stdout()
    tasks: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            tasks.put(line)
        os._exit(0)  # The parent has gone, perhaps in the middle of a task.

    threading.Thread(target=listen, daemon=True).start()
    keep_freed_memory()
    with quick_imports():
        import vlmfarm_engine.export  # noqa: F401

    while True:
        failure = None
        try:
            with machine_failures_named():
                _perform(*json.loads(tasks.get()))
        except VlmfarmError as error:
            failure = [error.code, error.message]
        print(json.dumps(failure), file=replies, flush=True)


if __name__ == "__main__":
    try:
        _serve()
    except KeyboardInterrupt:
        os._exit(130)
