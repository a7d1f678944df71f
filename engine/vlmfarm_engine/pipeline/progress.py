"""Times the stages, and tells the listener how the job is going."""

import time
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import get_args

from vlmfarm_core.progress import Listener, Notice, Progress, Stage


class ProgressTracker:
    """The job is always in one stage, so the timings add up to its whole time."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.notices: list[str] = []
        self._seconds: dict[Stage, float] = dict.fromkeys(get_args(Stage), 0.0)
        self._stage: Stage = "fetch"
        self._since = time.monotonic()
        self._done = 0.0
        self._spans: dict[Stage, tuple[float, float]] = {}

    def expect(self, seconds: Mapping[Stage, float]) -> None:
        """Gives each stage its share of the job. Until then, progress stays at zero."""
        total = sum(seconds.values())
        ends = (min(1.0, passed / total) for passed in accumulate(seconds.values(), initial=0))
        self._spans = dict(zip(seconds, pairwise(ends), strict=True))

    def enter(self, stage: Stage, message: str) -> None:
        self._book()
        self._stage = stage
        self.advance(0, message)

    def advance(self, share: float, message: str) -> None:
        start, end = self._spans.get(self._stage, (0, 0))
        self._done = max(self._done, start + (end - start) * share)
        self.listener(Progress(stage=self._stage, progress=self._done, message=message))

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
            self.listener(Notice(message=message))

    def count_checks_as_compression(self) -> None:
        """Checks that lead to a repair have helped to choose the weights."""
        self._book()
        self._seconds["compress"] += self._seconds["verify"]
        self._seconds["verify"] = 0.0

    def timings(self) -> dict[Stage, float]:
        self._book()
        return {stage: round(seconds, 3) for stage, seconds in self._seconds.items()}

    def _book(self) -> None:
        now = time.monotonic()
        self._seconds[self._stage] += now - self._since
        self._since = now
