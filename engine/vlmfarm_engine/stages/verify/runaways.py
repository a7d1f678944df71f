"""Answers that loop or never end, and whether the bundle is to blame for them.

Some float models run away by themselves on a good share of prompts. Which prompts those are then turns on near ties,
and changes with any rounding at all, so for such a model a runaway alone proves nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr
from torch import Tensor

from vlmfarm_engine.models.runtimes.serving import Reply
from vlmfarm_engine.stages.verify.plausibility import implausibility, logit_gaps

_LOOP_TOKENS, _LOOP_REPEATS = 20, 3
_NEAR_TIE_NATS = 1.0
_SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Ending:
    """How the float model's answer to a prompt ends, and how the bundle's does."""

    float_runs_away: bool
    bundle_runs_away: bool
    symptom: str | None = None
    """What the bundle's answer does and the float model's does not."""
    is_forced: bool = False
    """Given the same words so far, the float model would clearly have done otherwise."""


def longest_loop(tokens: Sequence[int]) -> range:
    """The longest stretch that is one phrase three or more times over, from the start of the second time."""
    values, longest, span = np.asarray(tokens), range(0), _LOOP_TOKENS - 1
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        breaks = np.flatnonzero(np.concatenate([[True], values[period:] != values[:-period], [True]]))
        place = int(np.diff(breaks).argmax())
        start, stop = int(breaks[place]), int(breaks[place + 1]) - 1 + period
        if stop - start >= _LOOP_REPEATS * period and stop - start > span:
            longest, span = range(start + period, stop), stop - start
    return longest


def without_final_loop(reply: Reply) -> Reply:
    """Any model can go on with a loop, so its hundreds of easy tokens would hide the error on the others."""
    loop = longest_loop(reply.tokens)
    is_stuck = loop and not reply.ended and loop.stop == len(reply.tokens)
    return Reply(reply.tokens[: loop.start + _LOOP_TOKENS], ended=False) if is_stuck else reply


def runs_away(reply: Reply) -> bool:
    """A repetition that ends by itself, as in a table of empty cells, is no runaway unless it is most of the answer."""
    return not reply.ended or 2 * len(longest_loop(reply.tokens)) > len(reply.tokens)


def symptom_of(float_reply: Reply, reply: Reply) -> str | None:
    if not runs_away(reply):
        return None
    if longest_loop(reply.tokens) and not longest_loop(float_reply.tokens):
        return "repeats itself"
    return "never ends" if float_reply.ended and not reply.ended else None


def judge_ending(float_reply: Reply, reply: Reply, float_logits: Tensor | None, end_tokens: Collection[int]) -> Ending:
    """`float_logits` are the float model's over `reply`. They are needed only if `symptom_of` finds something."""
    symptom, is_forced = symptom_of(float_reply, reply), False
    if symptom:
        assert float_logits is not None
        gaps, loop = logit_gaps(float_logits, reply, end_tokens), longest_loop(reply.tokens)
        would_end = float_logits.argmax(-1).numpy()[:, None] == np.array(list(end_tokens))
        turning_points = would_end.any(1)
        turning_points[list(loop[:_LOOP_TOKENS])] = True  # What counts in a loop is the way in.
        missed_the_end = float_reply.ended and (gaps[turning_points] > _NEAR_TIE_NATS).any()
        is_forced = bool(missed_the_end or (implausibility(float_logits, reply, end_tokens) > 1).any())
    return Ending(runs_away(float_reply), runs_away(reply), symptom, is_forced)


def faults(endings: Sequence[Ending], float_runs_away: bool) -> list[int]:
    """The indexes of the runaways that fail the bundle. `float_runs_away` is whether it did on any prompt so far.

    If it never did, all of them. Otherwise those that the float model would not have gone along with, or all of them
    if the bundle runs away more often than chance explains (a sign test).
    """
    worse = sum(ending.bundle_runs_away and not ending.float_runs_away for ending in endings)
    better = sum(ending.float_runs_away and not ending.bundle_runs_away for ending in endings)
    all_count = not float_runs_away or (worse > 0 and bdtr(better, worse + better, 0.5) < _SIGNIFICANCE)
    return [index for index, ending in enumerate(endings) if ending.symptom and (all_count or ending.is_forced)]


def count_runaways(endings: Sequence[Ending]) -> str:
    """For a check that passed."""
    own, floats = sum(e.bundle_runs_away for e in endings), sum(e.float_runs_away for e in endings)
    if not own:
        return f"All {len(endings)} answers end."
    counts = f"{own} of {len(endings)} answers loop or reach the limit, and {floats} of the float model's."
    if not any(ending.symptom for ending in endings):
        return counts
    return f"{counts} The float model runs away by itself too, and would go along with these."
