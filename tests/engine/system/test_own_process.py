import os
import subprocess
import sys

import pytest

from tests.support.checkpoints import checkpoint

CALLER = """
import ctypes, gc, os, sys
import torch, vlmfarm

class MallocFigures(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena ordblks smblks mapped a b c d e f".split()]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = MallocFigures

def settings():
    before = libc.mallinfo2().mapped
    for _ in range(40):
        libc.malloc(30 * 2**20)
    maps_large_blocks = libc.mallinfo2().mapped > before + 20
    collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 1000
    return maps_large_blocks, collector, os.getenv("THP_MEM_ALLOC_ENABLE"), torch.get_num_threads()

libc.mallopt(-3, 2**17)
torch.set_num_threads(3)
{prepare}
before = settings()
{call}
assert settings() == before, (settings(), before)
"""
COMPRESS = "vlmfarm.compress(sys.argv[1], 'bundle', method='fast', num_samples=2)"


def run_caller(tmp_path, prepare, call):
    command = [sys.executable, "-c", CALLER.format(prepare=prepare, call=call), checkpoint("smolvlm")]
    environment = os.environ | {"VLMFARM_DATA_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    environment.pop("THP_MEM_ALLOC_ENABLE", None)
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("prepare", ["", "gc.freeze(); gc.disable()"])
def test_a_caller_of_compress_keeps_its_collector_its_malloc_and_its_threads(tmp_path, prepare):
    done = run_caller(tmp_path, prepare, COMPRESS)
    assert done.returncode == 0, done.stderr


def test_the_engines_own_process_keeps_large_blocks_on_its_heap(tmp_path):
    call = "from vlmfarm_engine.system.own_process import tune_process; tune_process()"
    assert "AssertionError: ((False," in run_caller(tmp_path, "", call).stderr


def test_the_engines_own_process_exits_without_a_report_of_leaks():
    program = """
from vlmfarm_engine.system.own_process import quick_imports, tune_process
tune_process()
with quick_imports():
    import torch._dynamo
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""
