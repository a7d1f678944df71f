"""What a serving runtime gave for some requests. Light to import: GenAI's process uses it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    tokens: list[int]
    """Without the end token."""
    ended: bool
    first_token_seconds: float
    seconds: float


@dataclass(frozen=True)
class Served:
    replies: list[Reply]
    memory: int
    """Resident bytes."""


class ServingError(Exception):
    """The runtime could not load the bundle, or failed while it answered."""


class NotFiniteError(Exception):
    """The runtime came to logits that are not finite."""


def last_words(error: object) -> str:
    """OpenVINO's messages start with the places in its source that they passed through. The cause comes last."""
    return " ".join(str(error).split())[-300:]
