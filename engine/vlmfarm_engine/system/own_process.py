"""Settings of the whole process. A program that calls the engine as a library keeps its own."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TextIO, cast

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_is_own_process = False


def tune_process() -> None:
    """Only for a process that exists to run the engine, since none of this can be undone.

    By default glibc hands each freed tensor back to the kernel, and the next one pays a fault for every page.
    """
    global _is_own_process
    _is_own_process = True
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # PyTorch imports this GPU compiler if it can. At exit it would report the objects that we freeze as leaks.
    sys.modules.setdefault("triton", cast(ModuleType, None))


def claim_stdout() -> TextIO:
    """The real standard output, for our own lines. Whatever libraries print goes to standard error from now on."""
    own = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return own


@contextmanager
def quick_imports() -> Iterator[None]:
    """Pauses the garbage collector, which would keep walking the million objects that the model libraries make."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _is_own_process:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Hides the objects that exist now from the collector, for code that calls `gc.collect()` again and again."""
    # `unfreeze` undoes every freeze, so a caller that has frozen objects of its own is left alone.
    is_borrowed = not _is_own_process and gc.get_freeze_count() == 0
    if _is_own_process or is_borrowed:
        gc.freeze()
    try:
        yield
    finally:
        if is_borrowed:
            gc.unfreeze()


def release_freed_memory() -> None:
    """Hands back to the kernel the pages that glibc keeps for later."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
