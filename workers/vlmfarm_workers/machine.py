"""What Linux says of the memory of the node that a worker runs on, within the worker's cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


class Machine:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def memory(self) -> int:
        limits = [
            _read(folder / name)
            for folder in self._memory_cgroups()
            for name in ("memory.max", "memory.limit_in_bytes")
        ]
        return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])

    def oom_kills(self) -> int:
        """How often the kernel has killed for memory in the worker's cgroup, or failing that on the node."""
        names = ("memory.events", "memory.oom_control")
        for path in (
            *(folder / name for folder in self._memory_cgroups() for name in names),
            self._root / "proc/vmstat",
        ):
            for line in _read(path).splitlines():
                if line.startswith("oom_kill "):
                    return int(line.split()[1])
        return 0

    def _memory_cgroups(self) -> Iterator[Path]:
        """The worker's own, then those above it, in cgroups of either version."""
        for line in _read(self._root / "proc/self/cgroup").splitlines():
            _, controller, path = line.split(":", 2)
            if controller in ("", "memory"):
                own = Path(path.lstrip("/"))
                yield from (self._root / "sys/fs/cgroup" / controller / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
