"""Settings of the whole process."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim_stdout() -> TextIO:
    """The real standard output, for our own lines. Whatever libraries print goes to standard error from now on."""
    own = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return own


@contextmanager
def quick_imports() -> Iterator[None]:
    """The model libraries make a million objects that never die, and the collector would keep walking them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """By default glibc hands each freed tensor back to the kernel, and the next one pays a fault for every page."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
