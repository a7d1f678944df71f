"""Calls functions in a child process.

multiprocessing's pools do not fit: they import the caller's `__main__` again, and outlive a parent that is killed.
"""

import os
import signal
import sys
from collections.abc import Mapping
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import IO, Any, Self

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.processes import ProcessGroup
from vlmfarm_engine.system.errors import resource_errors
from vlmfarm_engine.system.own_process import quick_imports, tune_process

_STANDARD_ERROR = 2
_TUNED = "--tuned"


class ChildDiedError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status

    @property
    def ran_out_of_memory(self) -> bool:
        """Nobody but the kernel's out-of-memory killer sends the child alone a SIGKILL."""
        return self.status == -signal.SIGKILL


class ChildProcess:
    """Starts at once, so that the child imports the module `preload` while the parent goes on.

    What the child prints goes to `log`. With `tuned`, it has the engine's own settings of malloc and the collector.
    """

    def __init__(
        self,
        preload: str,
        environment: Mapping[str, str] | None = None,
        log: IO[bytes] | int = _STANDARD_ERROR,
        tuned: bool = False,
    ) -> None:
        self._connection, theirs = Pipe()
        self._group = ProcessGroup()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, preload, str(theirs.fileno()), *[_TUNED] * tuned]
            self._process = self._group.start(
                command, pass_fds=[theirs.fileno()], env={**os.environ, **(environment or {})}, stdout=log, stderr=log
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._group.close()
        self._process.wait()
        self._connection.close()

    def call(self, function: str, *arguments: object) -> Any:
        """`function` is `module:name`, so that the parent need not import it. Arguments and results are pickled.

        Raises the function's `VlmfarmError`. Any other exception ends the child, and raises `ChildDiedError`.
        """
        try:
            self._connection.send((function, arguments))
            result = self._connection.recv()
        except EOFError, OSError:
            raise ChildDiedError(self._process.wait()) from None
        if isinstance(result, VlmfarmError):
            raise result
        return result


def _serve(preload: str, connection: Connection) -> None:
    with quick_imports():
        import_module(preload)
    while True:
        function, arguments = connection.recv()
        try:
            with resource_errors():
                result = resolve_name(function)(*arguments)
        except VlmfarmError as error:
            result = error
        connection.send(result)


if __name__ == "__main__":
    if _TUNED in sys.argv:
        tune_process()
    _serve(sys.argv[1], Connection(int(sys.argv[2])))
