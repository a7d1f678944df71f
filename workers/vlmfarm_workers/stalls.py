"""Notices an engine that has stopped making progress."""

from collections.abc import Callable

from vlmfarm_core.errors import ErrorCode, VlmfarmError

_LOOKS_TO_A_STALL = 10
_STALLS_TO_A_SILENCE = 12
_ESTIMATES_TO_A_SILENCE = 4


class StallWatch:
    """Counts looks and not seconds, so that the pause of a whole machine is not held against its engine."""

    def __init__(self, activity: Callable[[], object], stall_seconds: float, expected_seconds: float) -> None:
        """`activity` gives a value that changes whenever the engine computes, reads or writes."""
        self.interval = stall_seconds / _LOOKS_TO_A_STALL
        self._activity = activity
        self._stall_seconds = stall_seconds
        # A deadlock can spin. But one step of a large model takes long, so a busy engine gets far more time.
        self._silence_seconds = max(_STALLS_TO_A_SILENCE * stall_seconds, _ESTIMATES_TO_A_SILENCE * expected_seconds)
        self._last_activity: object = None
        self._idle_looks = self._silent_looks = 0

    def heard_progress(self) -> None:
        self._idle_looks = self._silent_looks = 0

    def look(self) -> VlmfarmError | None:
        before, self._last_activity = self._last_activity, self._activity()
        self._idle_looks = self._idle_looks + 1 if before == self._last_activity else 0
        self._silent_looks += 1
        if self._idle_looks >= _LOOKS_TO_A_STALL:
            return VlmfarmError(ErrorCode.ENGINE_CRASHED, f"The engine did nothing for {self._stall_seconds:g} s.")
        if self._silent_looks * self.interval > self._silence_seconds:
            return VlmfarmError(
                ErrorCode.ENGINE_CRASHED, f"The engine made no progress for {self._silence_seconds:g} s."
            )
        return None
