"""What every stage may use besides its own inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vlmfarm_engine.system.cache import Cache


class StageProgress(Protocol):
    def advance(self, share: float, message: str) -> None:
        """`share` is how much of the current stage is done, from 0 to 1."""

    def notice(self, message: str) -> None:
        """Something that the user should know. The manifest keeps it."""


@dataclass(frozen=True)
class JobContext:
    cache: Cache
    scratch: Path
    progress: StageProgress
