"""Divides work into batches of a bounded size."""

from collections.abc import Sequence

KV_CACHE_BYTES = 4 * 2**30
"""The most for one batch of answers, unless a single prompt needs more."""


def split_by_total(sizes: Sequence[int], most: int) -> list[slice]:
    """Consecutive slices whose sizes add up to `most` or less. An item that is larger stands alone."""
    starts: list[int] = []
    total = 0
    for index, size in enumerate(sizes):
        if not starts or total + size > most:
            starts.append(index)
            total = 0
        total += size
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(sizes)], strict=False)]
