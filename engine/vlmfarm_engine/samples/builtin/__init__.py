"""Samples that need no download: photos, and pages, charts and screenshots that we draw."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from itertools import count, islice
from pathlib import Path
from typing import Literal

from PIL.Image import Image

from vlmfarm_engine.samples.builtin import questions
from vlmfarm_engine.samples.builtin.charts import draw_chart
from vlmfarm_engine.samples.builtin.documents import draw_document, draw_foreign_page
from vlmfarm_engine.samples.builtin.installed import DISTRIBUTIONS
from vlmfarm_engine.samples.builtin.languages import FOREIGN_QUESTIONS, FOREIGN_TOPICS
from vlmfarm_engine.samples.builtin.photos import crop_photo
from vlmfarm_engine.samples.builtin.screens import draw_screen
from vlmfarm_engine.samples.builtin.topics import TOPICS, Topic
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.cache import content_key
from vlmfarm_engine.system.versions import code_digest

Purpose = Literal["calibration", "verification", "tuning"]

# The first eight have every kind, since a model that cuts pictures into tiles sees few more.
_KINDS = (
    *("photo", "document", "chart", "screen", "text", "foreign text", "document", "foreign page"),
    *("photo", "document", "photo", "chart", "photo", "document", "screen", "photo", "photo"),
)
_DRAWINGS: dict[str, Callable[[Topic, int, random.Random], Image]] = {
    "document": draw_document,
    "chart": draw_chart,
    "screen": draw_screen,
    "foreign page": draw_foreign_page,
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
        topics = (FOREIGN_TOPICS if self.kind == "foreign page" else TOPICS)[self.purpose]
        turn = self.number + self.number // len(topics) + list(_DRAWINGS).index(self.kind)
        return _DRAWINGS[self.kind](topics[turn % len(topics)], self.number, chance)


def builtin_samples(purpose: Purpose, card_prompts: Sequence[str] = ()) -> Iterator[Sample]:
    """Endless. No photo and no topic serves two purposes. Every other picture of a kind gets one of `card_prompts`."""
    numbers = {kind: count() for kind in _KINDS}
    for index in count():
        kind = _KINDS[index % len(_KINDS)]
        number = next(numbers[kind])
        if kind == "text":
            yield Sample((questions.text_question(TOPICS[purpose], number),))
        elif kind == "foreign text":
            if number < len(FOREIGN_QUESTIONS[purpose]):
                yield Sample((FOREIGN_QUESTIONS[purpose][number],))
        elif card_prompts and number % 2 == 0:
            yield Sample((BuiltinPicture(purpose, kind, number), card_prompts[number // 2 % len(card_prompts)]))
        else:
            yield Sample((BuiltinPicture(purpose, kind, number), questions.question(kind, number, purpose)))


def anchor_samples(card_prompts: Sequence[str] = ()) -> list[Sample]:
    """One of each broad kind. Beside a narrow set, they keep the solver from harming the kinds that it lacks."""
    first = list(islice(builtin_samples("calibration", card_prompts), len(_KINDS)))
    # The second photo, since the first may be asked the card's prompt, which need not be about photos.
    places = (_KINDS.index("document"), _KINDS.index("photo", 1), _KINDS.index("text"), _KINDS.index("foreign text"))
    return [first[place] for place in places]


@cache
def _version() -> str:
    return content_key(code_digest(Path(__file__).parent), *map(metadata.version, DISTRIBUTIONS))
