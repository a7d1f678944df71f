"""The three efforts of the one solver. They differ in how many samples it sees, and how widely it searches."""

import math
from dataclasses import dataclass

from vlmfarm_core.spec import MAX_SAMPLES, Quantization


@dataclass(frozen=True)
class Effort:
    least_samples: int
    most_samples: int
    answers: int
    """To each sample. They share its picture and its prompt, so they cost less than more samples would."""
    answer_tokens: int
    """A sample keeps its first answer, and further ones while they add up to no more than this."""
    grading_tokens: float
    """Telling a good bundle from a fair one changes no job's outcome, so it ends after this many prompt tokens."""
    beams: int = 1
    """The ways of rounding a row that are followed side by side."""


PROMPT_TOKENS_A_SAMPLE = 224
"""Past the least, samples are taken until their prompts add up to this many tokens for each sample on offer."""

_EFFORTS = {
    "fast": Effort(least_samples=4, most_samples=8, answers=2, answer_tokens=128, grading_tokens=0),
    "auto": Effort(least_samples=8, most_samples=MAX_SAMPLES, answers=2, answer_tokens=512, grading_tokens=7000),
    "best": Effort(MAX_SAMPLES, MAX_SAMPLES, answers=4, answer_tokens=2048, grading_tokens=math.inf, beams=16),
}


def effort_of(recipe: Quantization) -> Effort:
    return _EFFORTS.get(recipe.method, _EFFORTS["auto"])
