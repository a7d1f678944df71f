"""One conversation, up to the question that the model is to answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from PIL.Image import Image

from vlmfarm_engine.samples.columns import Role
from vlmfarm_engine.system.cache import content_key


class Picture(Protocol):
    """Decoded on demand, so that memory does not follow the number of samples."""

    @property
    def digest(self) -> str:
        """The same for the same pixels."""

    def open(self) -> Image:
        """The picture in RGB, as a person sees it."""


@dataclass(frozen=True)
class Turn:
    role: Role
    content: Sequence[str | Picture]


@dataclass(frozen=True)
class Sample:
    content: Sequence[str | Picture]
    """The user's last turn, in order."""
    labels: Sequence[str] = ()
    """The right answers, if the set gives any. Any one of them counts."""
    history: Sequence[Turn] = ()
    """The system prompt and the turns before `content`."""
    place: str = field(default="", compare=False)
    """Where it was read, such as `metadata.csv, row 3`."""

    @property
    def turns(self) -> list[Turn]:
        return [*self.history, Turn("user", self.content)]

    @property
    def pictures(self) -> list[Picture]:
        return [part for turn in self.turns for part in turn.content if not isinstance(part, str)]

    @property
    def question(self) -> str:
        return _words(self.content)

    @property
    def transcript(self) -> str:
        """For people: the question alone, or each turn with its role."""
        return (
            "\n".join(f"{turn.role}: {_words(turn.content)}" for turn in self.turns) if self.history else self.question
        )


def _words(content: Sequence[str | Picture]) -> str:
    return "".join(part for part in content if isinstance(part, str))


def samples_digest(samples: Iterable[Sample]) -> str:
    """Of the roles, words and pixels, in order, however they were saved."""

    def parts(content: Sequence[str | Picture]) -> list[object]:
        return [part if isinstance(part, str) else [part.digest] for part in content]

    return content_key([[*({t.role: parts(t.content)} for t in s.history), *parts(s.content)] for s in samples])


def labelled_digest(samples: Iterable[Sample]) -> str:
    return content_key([[samples_digest([sample]), list(sample.labels)] for sample in samples])
