"""The one way in which an attribute of another library is replaced."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Raises `AttributeError` if the library no longer has the name, so that a patch cannot silently do nothing."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
