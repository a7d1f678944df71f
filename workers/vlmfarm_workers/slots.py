"""Shares a worker's cores, memory and disk among the jobs that it runs at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from vlmfarm_engine.system.hardware import Core

_CORES_PER_SLOT = 16


@dataclass(frozen=True)
class CpuShare:
    cpus: frozenset[int]
    """The logical CPUs that a job is pinned to."""
    threads: int
    """One to a physical core, or fewer if the slots share a quota."""


def divide_cores(nodes: list[list[Core]], usable_cores: int, count: int | None = None) -> list[CpuShare]:
    """A slot spans NUMA nodes only if one of them has few cores, or if there are fewer slots than nodes."""
    nodes, all_cores = _join_small_nodes(nodes), sum(map(len, nodes))
    if count is None:
        count = sum(max(1, len(cores) // _CORES_PER_SLOT) for cores in nodes)
        if usable_cores < all_cores:  # a quota: the cores are not ours alone
            count = min(count, max(1, usable_cores // _CORES_PER_SLOT))
    if count < len(nodes):
        nodes = [[core for cores in nodes[first::count] for core in cores] for first in range(count)]
    shares = [1] * len(nodes)
    for _ in range(count - len(nodes)):
        shares[max(range(len(nodes)), key=lambda node: len(nodes[node]) / (shares[node] + 1))] += 1
    slots = []
    for cores, share in zip(nodes, shares, strict=True):
        for index in range(share):
            start, stop = index * len(cores) // share, (index + 1) * len(cores) // share
            own = cores[start : max(stop, start + 1)]
            threads = max(1, len(own) * min(usable_cores, all_cores) // all_cores)
            slots.append(CpuShare(frozenset().union(*own), threads))
    return slots


def _join_small_nodes(nodes: list[list[Core]]) -> list[list[Core]]:
    """A cpuset may leave a node a core or two. A job there would lose far more than remote memory costs it."""
    nodes = sorted(nodes, key=len, reverse=True)
    while len(nodes) > 1 and len(nodes[-1]) < _CORES_PER_SLOT // 2:
        nodes = sorted([*nodes[:-2], nodes[-2] + nodes[-1]], key=len, reverse=True)
    return nodes


@dataclass(eq=False)
class Slot:
    share: CpuShare
    memory: int = 0
    disk: int = 0
    is_running: bool = False
    had_company: bool = False
    """Whether another job ran on the worker at any time during this one."""


class Slots:
    def __init__(self, shares: list[CpuShare], memory: int) -> None:
        self.count = len(shares)
        self.memory = memory
        self._free = list(shares)
        self._taken: list[Slot] = []
        self._changed = threading.Condition()

    @property
    def reserved_disk(self) -> int:
        with self._changed:
            return sum(slot.disk for slot in self._taken)

    @property
    def has_free(self) -> bool:
        return bool(self._free)

    def start(self, slot: Slot) -> None:
        """Its job has been claimed. A slot that was reserved for a claim which failed was no company to the others."""
        with self._changed:
            slot.is_running = True
            running = [other for other in self._taken if other.is_running]
            for other in running:
                other.had_company |= len(running) > 1

    def wait_for_idle(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._taken, timeout)

    @contextmanager
    def reserve(self, memory: int, disk: int, free_disk: int) -> Iterator[Slot | None]:
        """Yields None if the job does not fit beside those that run."""
        slot = None
        with self._changed:
            free_memory = self.memory - sum(other.memory for other in self._taken)
            if self._free and memory <= free_memory and disk <= free_disk - self.reserved_disk:
                slot = Slot(self._free.pop(0), memory, disk)
                self._taken.append(slot)
        try:
            yield slot
        finally:
            if slot:
                with self._changed:
                    self._taken.remove(slot)
                    self._free.append(slot.share)
                    self._changed.notify_all()
