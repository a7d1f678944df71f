"""What Linux says of the memory of the node that a worker runs on, within the worker's cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_NEARLY_ALL = 0.95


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

    def is_about_to_kill_all(self) -> bool:
        """Whether memory is nearly used up in a cgroup that is killed whole, as Kubernetes has it on cgroup v2."""
        for folder in self._memory_cgroups():
            if _read(folder / "memory.oom.group") == "1" and (limit := _read(folder / "memory.max")).isdigit():
                usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                if sum(int(usage.get(kind, 0)) for kind in ("anon", "shmem")) > _NEARLY_ALL * int(limit):
                    return True
        return False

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
