"""Chooses rows from across a set in one pass, since the first rows of a log are often all alike."""

import heapq
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

SMALL_SET = 64
"""A default job uses all of a set up to this size, so its rows stay in their order."""
_GOLDEN = 0x9E3779B97F4A7C15  # 2⁶⁴ divided by the golden ratio


class SpreadRows[Item]:
    """The `most` rows whose number times the golden ratio has the smallest fractional part, smallest first.

    Any first few of those lie evenly over the set. The choice depends on nothing but the number of rows, and changes
    little when rows are added. The rows wait in a file, so memory does not follow their size.
    """

    def __init__(self, rows: Iterable[Item], most: int, scratch: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        kept: list[tuple[int, int]] = []
        self.count = 0
        for row in rows:
            rank = -(self.count * _GOLDEN % 2**64)
            self.count += 1
            is_full = len(kept) == max(most, SMALL_SET)
            if not is_full or rank > kept[0][0]:
                (heapq.heapreplace if is_full else heapq.heappush)(kept, (rank, self._file.tell()))
                pickle.dump(row, self._file, pickle.HIGHEST_PROTOCOL)
        offsets = [offset for _, offset in sorted(kept, reverse=True)]
        self._offsets = sorted(offsets) if self.count <= SMALL_SET else offsets

    def __iter__(self) -> Iterator[Item]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield pickle.load(self._file)
