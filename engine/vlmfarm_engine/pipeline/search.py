"""Finds how much rounding error a bundle can have and still meet its target."""

import math
from collections.abc import Callable
from typing import NamedTuple

_ROUNDS = 4
_AIM = 0.93
_CLOSE_ENOUGH = 0.8
_NEGLIGIBLE_SHARE = 0.02
_BLIND_STEP = 1 / 3
_LONGEST_STEP, _NARROWEST_BRACKET = 4.0, 1.5


def largest_passing_share(measure: Callable[[float], float], target: float) -> float:
    """`measure` gives the KL of the bundle that keeps a share of the error. Gives 0 if no share was seen to pass."""
    passing, passing_kl = 0.0, 0.0
    failing, failing_kl = 1.0, measure(1.0)
    if failing_kl <= target:
        return 1.0
    for _ in range(_ROUNDS):
        share = passing + (failing - passing) * (_AIM * target - passing_kl) / (failing_kl - passing_kl)
        if share < _NEGLIGIBLE_SHARE or passing_kl >= _CLOSE_ENOUGH * target:
            break
        if (kl := measure(share)) <= target:
            passing, passing_kl = share, kl
        else:
            failing, failing_kl = share, kl
    return passing


class MixResult(NamedTuple):
    kl: float
    passed: bool
    is_clear: bool = True
    """False for a failure that one near tie could explain: a small drop in accuracy, or an answer at the gate."""


def share_for_smallest(measure: Callable[[float], MixResult], target: float) -> float:
    """The largest share that was seen to pass, which may be above 1. If none was, one below all that were tried.

    KL is about proportional to the share. Accuracy gives no such hint, so a failure by it halves the bracket. One near
    tie can change a whole answer, so until a share has passed, only a clear failure rules out the larger ones.
    """
    share, least, passing, failing = 1.0, 1.0, 0.0, math.inf
    for _ in range(_ROUNDS + 1):
        trial, least = measure(share), min(least, share)
        if trial.passed:
            passing = share
        elif trial.is_clear or passing or trial.kl >= _CLOSE_ENOUGH * target:
            failing = share
        if (trial.passed and trial.kl >= _CLOSE_ENOUGH * target) or failing < _NARROWEST_BRACKET * passing:
            break
        share *= min(_LONGEST_STEP, _AIM * target / trial.kl) if trial.kl else _LONGEST_STEP
        if not passing < share <= _AIM * failing:
            share = math.sqrt(passing * failing) if passing else min(failing, least) * _BLIND_STEP
        if share < _NEGLIGIBLE_SHARE:
            break
    return passing or least * _BLIND_STEP


def share_after_failure(share: float, kl: float | None, target: float | None, repairs: int) -> float:
    """A missed target says how far to go. Any other fault gives no such hint. The last repair is all int8."""
    share *= _AIM**2 * target / kl if kl and target and kl > target else _BLIND_STEP
    return share if share >= 3 * _NEGLIGIBLE_SHARE and repairs < _ROUNDS - 1 else 0.0
