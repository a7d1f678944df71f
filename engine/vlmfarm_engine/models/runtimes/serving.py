"""What a serving runtime gave for some requests. Light to import: GenAI's process uses it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class GenAiRequest(NamedTuple):
    question: str
    pictures: list[NDArray[np.uint8]]
    """Each is [height, width, 3]."""
    max_tokens: int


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


@dataclass(frozen=True)
class Tokenized:
    tokens: list[list[int]]
    texts: list[str]
    chats: dict[str, list[str]]
    """The prompts, by the template that made them and who reads it so."""


class ServingError(Exception):
    """The runtime could not load the bundle, or failed while it answered."""


class NotFiniteError(Exception):
    """The runtime came to logits that are not finite."""
