"""The three efforts of the one solver. They differ in how many tokens it sees, and how widely it searches."""

from dataclasses import dataclass

from vlmfarm_core.spec import MAX_SAMPLES, Quantization


@dataclass(frozen=True)
class Effort:
    samples: int
    """The most that are used."""
    answers: int
    """To each sample. They share its picture and its prompt, so they cost less than more samples would."""
    answer_tokens: int
    beams: int = 1
    """The ways of rounding a row that are followed side by side."""


_EFFORTS = {
    "fast": Effort(samples=8, answers=3, answer_tokens=32),
    "auto": Effort(samples=MAX_SAMPLES, answers=2, answer_tokens=48),
    "best": Effort(samples=MAX_SAMPLES, answers=24, answer_tokens=48, beams=16),
}


def effort_of(recipe: Quantization) -> Effort:
    return _EFFORTS.get(recipe.method, _EFFORTS["auto"])
