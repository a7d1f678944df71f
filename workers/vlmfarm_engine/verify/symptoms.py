"""Judge a served answer by how likely the float model finds it, so that a model's own nature is never a fault."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vlmfarm_engine.runtime.serving import Reply

_IMPLAUSIBLE_NATS = 4.0
_DEVIATIONS, _WIDEST_SHARE = 3, 3 / 4
_LOOP_TOKENS, _LOOP_REPEATS = 12, 3
_LEAST_IMPLAUSIBLE = 3


def surprises(float_logits: Tensor, reply: Reply, end_tokens: Collection[int], kl: float = 0.0) -> Tensor:
    """How far each token lies below the float model's best, after the same tokens. Above 1 it is implausible.

    The unit is 4 nats, or half the way from the best logit to the median if that is less. Flat logits thus still
    tell a near tie from an arbitrary token. `kl` is the weights' measured and accepted error. Among flat logits it
    widens the unit, though never so far that an arbitrary token would pass.
    """
    chosen = float_logits[torch.arange(len(reply.tokens)), torch.tensor(reply.tokens, dtype=torch.long)]
    if reply.ended:
        chosen = torch.cat([chosen, float_logits[-1, list(end_tokens)].amax(0, keepdim=True)])
    best = float_logits.amax(-1)
    spread = best - float_logits.median(-1).values
    # Logits that are off by a standard deviation of s give a KL of about s² / 2.
    unit = (spread / 2).clamp_min(_DEVIATIONS * math.sqrt(2 * kl)).minimum(_WIDEST_SHARE * spread)
    return (best - chosen) / unit.clamp(1e-12, _IMPLAUSIBLE_NATS)


def is_far_off(surprise: Tensor, share: float) -> bool:
    implausible = int((surprise > 1).sum())
    return implausible >= _LEAST_IMPLAUSIBLE and implausible > share * len(surprise)


def ends_in_loop(tokens: Sequence[int]) -> bool:
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False
