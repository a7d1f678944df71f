"""Turns the ways in which a machine gives out into errors that name them."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from vlmfarm_core.errors import ErrorCode, VlmfarmError, is_disk_full

_OUT_OF_MEMORY = (os.strerror(errno.ENOMEM), "bad_alloc", "Failed to allocate")


@contextmanager
def machine_failures_named() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, VlmfarmError) and error.code in (ErrorCode.DISK_FULL, ErrorCode.OUT_OF_MEMORY):
            raise
        if is_disk_full(error):
            raise VlmfarmError(ErrorCode.DISK_FULL, f"The disk is full, or refused a write: {error}") from error
        if isinstance(error, MemoryError) or any(words in str(error) for words in _OUT_OF_MEMORY):
            raise VlmfarmError(ErrorCode.OUT_OF_MEMORY, f"The job ran out of memory: {error}") from error
        raise
