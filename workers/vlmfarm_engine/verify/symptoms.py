"""Judge a served answer by how likely the float model finds it, so that a model's own nature is never a fault."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from vlmfarm_engine.runtime.serving import Reply

_IMPLAUSIBLE_NATS = 4.0
_LOOP_TOKENS, _LOOP_REPEATS = 12, 3
_LEAST_IMPLAUSIBLE = 3


def surprises(float_logits: Tensor, reply: Reply, end_tokens: Collection[int]) -> Tensor:
    """How far each token lies below the float model's best, after the same tokens. Above 1 it is implausible.

    The unit is 4 nats, or half the way from the best logit to the median if that is less. Flat logits thus still
    tell a near tie from an arbitrary token.
    """
    chosen = float_logits[torch.arange(len(reply.tokens)), torch.tensor(reply.tokens, dtype=torch.long)]
    if reply.ended:
        chosen = torch.cat([chosen, float_logits[-1, list(end_tokens)].amax(0, keepdim=True)])
    best = float_logits.amax(-1)
    unit = ((best - float_logits.median(-1).values) / 2).clamp(1e-12, _IMPLAUSIBLE_NATS)
    return (best - chosen) / unit


def is_far_off(surprise: Tensor, share: float) -> bool:
    implausible = int((surprise > 1).sum())
    return implausible >= _LEAST_IMPLAUSIBLE and implausible > share * len(surprise)


def ends_in_loop(tokens: Sequence[int]) -> bool:
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        span = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
            return True
    return False
