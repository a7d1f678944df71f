"""Judges a served answer by how likely the float model finds it."""

from collections.abc import Collection

import torch
from torch import Tensor

from vlmfarm_engine.models.runtimes.serving import Reply

STRETCH_TOKENS = 24
_IMPLAUSIBLE_NATS = 4.0
_LEAST_IMPLAUSIBLE = 3


def logit_gaps(float_logits: Tensor, reply: Reply, end_tokens: Collection[int]) -> Tensor:
    """How many nats each token lies below the float model's best, after the same tokens. An ending is one token."""
    chosen = float_logits[torch.arange(len(reply.tokens)), torch.tensor(reply.tokens, dtype=torch.long)]
    if reply.ended:
        chosen = torch.cat([chosen, float_logits[-1, list(end_tokens)].amax(0, keepdim=True)])
    return float_logits.amax(-1) - chosen


def implausibility(float_logits: Tensor, reply: Reply, end_tokens: Collection[int]) -> Tensor:
    """The regrets, in a unit above which a token is implausible.

    The unit is 4 nats, or half the way from the best logit to the median if that is less. Flat logits thus still
    tell a near tie from an arbitrary token.
    """
    spread = float_logits.amax(-1) - float_logits.median(-1).values
    return logit_gaps(float_logits, reply, end_tokens) / (spread / 2).clamp(1e-12, _IMPLAUSIBLE_NATS)


def is_far_off(scores: Tensor, share: float) -> bool:
    implausible = int((scores > 1).sum())
    return implausible >= _LEAST_IMPLAUSIBLE and implausible > share * len(scores)


def has_far_off_stretch(scores: Tensor) -> bool:
    """Whether most tokens are implausible in any part of an answer, however well the rest goes."""
    stretches = scores.unfold(0, min(STRETCH_TOKENS, len(scores)), 1)
    return is_far_off(stretches[(stretches > 1).sum(1).argmax()], share=1 / 2)
