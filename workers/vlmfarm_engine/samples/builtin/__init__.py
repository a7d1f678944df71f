"""Samples that need no download: photos, and documents, charts and screenshots that we draw."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import count, islice
from pathlib import Path
from typing import Literal

from PIL.Image import Image

from vlmfarm_engine.cache import content_key
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.samples.builtin import questions
from vlmfarm_engine.samples.builtin.charts import draw_chart
from vlmfarm_engine.samples.builtin.documents import draw_document
from vlmfarm_engine.samples.builtin.photos import crop_photo
from vlmfarm_engine.samples.builtin.screens import draw_screen
from vlmfarm_engine.samples.builtin.topics import TOPICS, Topic
from vlmfarm_engine.version import code_digest

Purpose = Literal["calibration", "verification", "tuning"]

# Any run of eight has every kind of picture.
_KINDS = (
    *("photo", "document", "photo", "chart", "photo", "screen", "photo", "chart"),
    *("photo", "document", "photo", "screen", "photo", "document", "chart", "text"),
)
_DRAWINGS: dict[str, Callable[[Topic, int, random.Random], Image]] = {
    "document": draw_document,
    "chart": draw_chart,
    "screen": draw_screen,
}


@dataclass(frozen=True)
class BuiltinPicture:
    purpose: Purpose
    kind: str
    number: int

    @property
    def digest(self) -> str:
        return content_key(_version(), self.purpose, self.kind, self.number)

    def open(self) -> Image:
        chance = random.Random(f"{self.purpose} {self.kind} {self.number}")
        if self.kind == "photo":
            return crop_photo(self.purpose, self.number, chance)
        topics = TOPICS[self.purpose]
        turn = self.number + self.number // len(topics) + list(_DRAWINGS).index(self.kind)
        return _DRAWINGS[self.kind](topics[turn % len(topics)], self.number, chance)


def builtin_samples(purpose: Purpose) -> Iterator[Sample]:
    """Endless. No photo and no topic serves two purposes."""
    numbers = {kind: count() for kind in _KINDS}
    for index in count():
        kind = _KINDS[index % len(_KINDS)]
        number = next(numbers[kind])
        if kind == "text":
            yield Sample((questions.text_question(TOPICS[purpose], number),))
        else:
            yield Sample((BuiltinPicture(purpose, kind, number), questions.question(kind, number, purpose)))


def builtin_checks(n: int) -> list[Sample]:
    """Samples that no calibration sees, and that a report may show. The first 15 each have one picture."""
    return list(islice(builtin_samples("verification"), n))


@cache
def _version() -> str:
    return content_key(code_digest(Path(__file__).parent), metadata.version("pillow"), metadata.version("scikit-image"))
