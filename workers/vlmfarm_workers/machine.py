"""What Linux says of the node that a worker runs on, within the worker's affinity and cgroups."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

Core = frozenset[int]
"""The logical CPUs of one physical core."""


class Machine:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def numa_nodes(self, allowed: set[int] | None = None) -> list[list[Core]]:
        nodes: defaultdict[str, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
        for cpu in sorted(allowed or os.sched_getaffinity(0)):
            folder = self._root / f"sys/devices/system/cpu/cpu{cpu}"
            node = next((link.name for link in folder.glob("node[0-9]*")), "")
            nodes[node][_read(folder / "topology/thread_siblings_list") or str(cpu)].add(cpu)
        return [[frozenset(core) for core in cores.values()] for cores in nodes.values()]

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
