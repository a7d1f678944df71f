"""What this machine's CPU is and can do. Workers ask too, so it loads no model library."""

import os
import platform
import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

_INSTRUCTION_SETS = ("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8", "sve")
_BF16_SETS = {"amx_bf16", "avx512_bf16"}
_CPUS = Path("/sys/devices/system/cpu")

Core = frozenset[int]
"""The logical CPUs of one physical core."""


@dataclass(frozen=True, order=True)
class Cpu:
    """What decides a job's speed."""

    cores: int
    has_bf16: bool

    @classmethod
    def of(cls, cores: int, instruction_sets: Collection[str]) -> Self:
        return cls(cores, not _BF16_SETS.isdisjoint(instruction_sets))


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.machine()


def is_intel() -> bool:
    return _cpuinfo("vendor_id") == "GenuineIntel"


def instruction_sets() -> list[str]:
    flags = (_cpuinfo("flags") or _cpuinfo("Features")).split()
    return [name for name in _INSTRUCTION_SETS if name in flags]


def multiplies_in_bf16() -> bool:
    """Whether the solver's large matmuls use bf16. `VLMFARM_BF16` set to 1 or 0 overrides the CPU's answer."""
    native = not _BF16_SETS.isdisjoint(instruction_sets())
    return {"1": True, "0": False}.get(os.environ.get("VLMFARM_BF16", ""), native)


def numa_nodes() -> list[list[Core]]:
    """The physical cores within the affinity mask, by their NUMA node."""
    nodes: defaultdict[str, defaultdict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for cpu in sorted(os.sched_getaffinity(0)):
        node = next((link.name for link in _CPUS.glob(f"cpu{cpu}/node[0-9]*")), "")
        siblings = _CPUS / f"cpu{cpu}/topology/thread_siblings_list"
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].add(cpu)
    return [[frozenset(core) for core in cores.values()] for cores in nodes.values()]


def granted_cores() -> int:
    """Physical cores within the affinity mask and the cgroup's quota."""
    from joblib import cpu_count  # It imports NumPy, which a repeated request has no use for.

    # Under a mask or a quota joblib counts hyperthreads, even when it is asked for physical cores.
    granted = int(cpu_count(only_physical_cores=True))
    return min(granted, sum(map(len, numa_nodes()))) if sys.platform == "linux" else granted


def engine_threads() -> int:
    """One to a core. `OMP_NUM_THREADS` lowers the count."""
    cores, asked = granted_cores(), os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(asked)) if asked.isdigit() and int(asked) else cores


@cache
def _cpuinfo(field: str) -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")
    return ""
