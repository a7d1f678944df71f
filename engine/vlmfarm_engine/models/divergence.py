"""How far one model's predictions are from another's."""

from torch import Tensor

_ROWS_AT_ONCE = 64


def compare_logits(expected: Tensor, actual: Tensor) -> tuple[float, int]:
    """The sum of KL(expected ‖ actual) over the rows, and the number of rows with the same first choice."""
    divergence = 0.0
    for ours, theirs in zip(expected.split(_ROWS_AT_ONCE), actual.split(_ROWS_AT_ONCE), strict=True):
        logs = ours.log_softmax(-1)
        divergence += float((logs.exp() * (logs - theirs.log_softmax(-1))).sum(-1).double().sum())
    return divergence, int((expected.argmax(-1) == actual.argmax(-1)).sum())
