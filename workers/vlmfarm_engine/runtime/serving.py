"""What a serving runtime gave for some requests. Light to import: GenAI's process uses it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    """Without the end token."""
    ended: bool

    @classmethod
    def of(cls, tokens: Sequence[int], end_tokens: Collection[int]) -> Self:
        length = next((index for index, token in enumerate(tokens) if token in end_tokens), len(tokens))
        return cls(list(tokens[:length]), length < len(tokens))


@dataclass(frozen=True)
class Speed:
    first_token_seconds: float
    tokens_per_second: float | None
    memory: int
    """Resident bytes."""
    batch_tokens_per_second: float | None = None


@dataclass(frozen=True)
class Served:
    replies: list[Reply]
    speed: Speed | None = None


class ServingError(Exception):
    """The runtime could not load the bundle, or failed while it answered."""


class NotFiniteError(Exception):
    """The runtime came to logits that are not finite."""


def last_words(error: object) -> str:
    """OpenVINO's messages start with the places in its source that they passed through. The cause comes last."""
    return " ".join(str(error).split())[-300:]
