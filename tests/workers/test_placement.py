import os

import joblib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlmfarm_engine.system import hardware
from vlmfarm_workers.machine import Machine
from vlmfarm_workers.slots import CpuShare, Slots, divide_cores


def write(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def nodes_of(*sizes):
    cpus = iter(range(sum(sizes)))
    return [[frozenset([next(cpus)]) for _ in range(size)] for size in sizes]


@pytest.fixture
def two_sockets(tmp_path, monkeypatch):
    for cpu in range(128):  # 64 cores; the second thread of core n is CPU n + 64
        core = cpu % 64
        write(tmp_path, {f"cpu{cpu}/topology/thread_siblings_list": f"{core},{core + 64}"})
        write(tmp_path, {f"cpu{cpu}/node{core // 32}": ""})
    monkeypatch.setattr(hardware, "_CPUS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def grant(cpus, quota=128):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        monkeypatch.setattr(joblib, "cpu_count", lambda **_: min(len(cpus), quota))

    return grant


def test_a_two_socket_node_is_cut_into_whole_cores_within_each_numa_node(two_sockets):
    two_sockets(range(128))

    slots = divide_cores(hardware.numa_nodes(), usable_cores=64)

    cpus = [frozenset({*range(first, first + 16), *range(first + 64, first + 80)}) for first in (0, 16, 32, 48)]
    assert slots == [CpuShare(own, 16) for own in cpus]


@pytest.mark.parametrize(
    ("cpus", "quota", "threads"),
    [([*range(16), *range(64, 80)], 128, 16), (range(16), 128, 16), (range(128), 100, 64), (range(128), 12, 12)],
)
def test_the_engine_starts_no_thread_for_a_hyperthread(two_sockets, cpus, quota, threads):
    two_sockets(cpus, quota)
    assert hardware.engine_threads() == threads


def test_slots_share_a_cpu_quota():
    assert divide_cores(nodes_of(32, 32), usable_cores=8) == [CpuShare(frozenset(range(64)), 8)]
    assert [slot.threads for slot in divide_cores(nodes_of(32, 32), usable_cores=32)] == [16, 16]
    assert [slot.threads for slot in divide_cores(nodes_of(64), usable_cores=8, count=2)] == [4, 4]


@pytest.mark.parametrize(
    ("sizes", "count", "threads"), [((15, 1), None, [16]), ((1, 31), None, [16, 16]), ((15, 1), 2, [8, 8])]
)
def test_a_lopsided_cpuset_gives_no_tiny_slot(sizes, count, threads):
    assert [slot.threads for slot in divide_cores(nodes_of(*sizes), sum(sizes), count)] == threads


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.integers(1, 50), st.integers(1, 200))
def test_slots_use_every_core_and_share_none_while_there_are_enough(sizes, count, quota):
    nodes = nodes_of(*sizes)
    slots = divide_cores(nodes, min(quota, sum(sizes)), count)
    cpus = [slot.cpus for slot in slots]

    assert len(slots) == count
    assert all(cpus)
    assert set().union(*cpus) == set(range(sum(sizes)))
    assert sum(slot.threads for slot in slots if slot.threads > 1) <= quota
    if count <= sum(sizes):
        assert sum(map(len, cpus)) == sum(sizes)
    if count >= len(nodes) and min(sizes) >= 8:
        assert all(any(own <= set().union(*node) for node in nodes) for own in cpus)


def test_a_slot_is_given_only_while_memory_and_disk_are_left():
    slots = Slots(divide_cores(nodes_of(2), 2, count=2), memory=10)
    with slots.reserve(6, 6, free_disk=10) as first:
        for memory, disk in ((5, 1), (1, 5)):
            with slots.reserve(memory, disk, free_disk=10) as refused:
                assert refused is None
        slots.start(first)
        with slots.reserve(4, 4, free_disk=10) as lost_its_claim:
            assert lost_its_claim.share != first.share
        assert not first.had_company
        with slots.reserve(4, 4, free_disk=10) as second:
            slots.start(second)
        assert first.had_company
        assert second.had_company


@pytest.mark.parametrize(("whole", "used", "expected"), [("1", 960, True), ("1", 900, False), ("0", 999, False)])
def test_a_kill_of_the_whole_container_is_seen_coming(tmp_path, whole, used, expected):
    files = {"memory.max": "1000", "memory.oom.group": whole, "memory.stat": f"anon {used}\nfile 5000"}
    write(tmp_path, {"proc/self/cgroup": "0::/"} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert Machine(tmp_path).is_about_to_kill_all() == expected


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/worker",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/worker/memory.max": "max",
            "sys/fs/cgroup/pod/worker/memory.events": "oom 5\noom_kill 3\noom_group_kill 0",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/unseen\n1:cpu:/\n0::/",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3",
        },
    ],
)
def test_memory_and_kills_come_from_the_cgroup(tmp_path, files):
    write(tmp_path, files | {"proc/vmstat": "oom_kill 99"})
    assert (Machine(tmp_path).memory(), Machine(tmp_path).oom_kills()) == (1000, 3)
