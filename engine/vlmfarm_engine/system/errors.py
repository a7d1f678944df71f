"""Turns the many exceptions of the model libraries into errors that name their cause."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from vlmfarm_core.errors import ErrorCode, VlmfarmError, is_disk_full

_OUT_OF_MEMORY = (os.strerror(errno.ENOMEM), "bad_alloc", "Failed to allocate")


@contextmanager
def wrap_errors(what: str, code: ErrorCode = ErrorCode.INVALID_MODEL) -> Iterator[None]:
    """Any exception inside becomes a `VlmfarmError` whose message starts with `what`."""
    try:
        yield
    except VlmfarmError, MemoryError:
        raise
    except Exception as error:
        raise VlmfarmError(code, f"{what}: {error}") from error


@contextmanager
def resource_errors() -> Iterator[None]:
    """A full disk or too little memory gets its own error code, whichever library met it."""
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


def error_tail(error: object) -> str:
    """OpenVINO's messages start with the places in its source that they passed through. The cause comes last."""
    return " ".join(str(error).split())[-300:]
