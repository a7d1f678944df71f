"""The gate's prompts: short and long, with and without a picture. None holds anything of the user's."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image, Resampling

from vlmfarm_engine.samples.sample import Picture, Sample

SHORT = Sample(("What is the capital of France?",))
MEDIUM = Sample(
    (
        "A small bakery opens at six. It sells bread, rolls and two kinds of cake. On weekdays most customers come "
        "before nine and buy bread, but on Saturdays they come later and the cake runs out by noon. The owner throws "
        "away many rolls each evening and wants to waste less. What would you advise her to change, and why?",
    )
)
PHONE_MEGAPIXELS, _PHONE_SIZE = 12, (4032, 3024)

_NOTES_QUESTION = "Say in a few sentences what these notes are about."
_WHO = ("the harbour pilot", "a young engineer", "the night guard", "our cook", "the ferry captain", "an inspector")
_DID = ("repaired", "counted", "painted", "photographed", "moved", "tested", "cleaned")
_WHAT = ("the signal lamps", "two fishing boats", "the old crane", "a stack of crates", "the fuel pumps")
_WHEN = ("before dawn", "after lunch", "in heavy rain", "at low tide", "while the wind rose", "late in the evening")


@dataclass(frozen=True)
class _Enlarged:
    picture: Picture

    @property
    def digest(self) -> str:
        return f"{self.picture.digest} at {_PHONE_SIZE}"

    def open(self) -> Image:
        return self.picture.open().resize(_PHONE_SIZE, Resampling.NEAREST)


def phone_photo(pictured: Sample) -> Sample:
    """The same question, about its picture at the size that a phone takes."""
    return Sample((_Enlarged(pictured.pictures[0]), pictured.question))


def long_question(tokenizer: Any, tokens: int) -> str:
    """Notes that do not repeat themselves and a question about them, in about this many tokens."""
    choose = random.Random(0).choice
    notes: list[str] = []
    tokens -= len(tokenizer.encode(_NOTES_QUESTION))
    for day in itertools.count(1):
        note = f"On day {day}, {choose(_WHO)} {choose(_DID)} {choose(_WHAT)} {choose(_WHEN)}."
        tokens -= len(tokenizer.encode(f" {note}", add_special_tokens=False))
        if tokens < 0 and notes:
            break
        notes.append(note)
    return " ".join([*notes, _NOTES_QUESTION])
