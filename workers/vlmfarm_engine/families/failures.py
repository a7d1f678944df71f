"""The model libraries raise every kind of exception; users get one that names what failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from vlmfarm_core.errors import ErrorCode, VlmfarmError


@contextmanager
def explained(what: str, code: ErrorCode = ErrorCode.INVALID_MODEL) -> Iterator[None]:
    try:
        yield
    except (VlmfarmError, MemoryError):
        raise
    except Exception as error:
        raise VlmfarmError(code, f"{what}: {error}") from error
