"""95% intervals whose unit is the sample, since the tokens or words of one answer rise and fall together."""

import math
from collections.abc import Sequence

from scipy.special import stdtrit


def ratio_with_error(sums: Sequence[float], sizes: Sequence[int], added_variance: float = 0.0) -> tuple[float, float]:
    """Σ sums / Σ sizes, and half its interval: Student's t on the cluster-robust variance of a ratio.

    One sample says nothing of the spread, so its interval is as wide as the figure itself.
    """
    count, total = len(sums), sum(sizes)
    mean = sum(sums) / total
    if count == 1:
        return mean, max(abs(mean), 2 * math.sqrt(added_variance))
    squares = sum((own - mean * size) ** 2 for own, size in zip(sums, sizes, strict=True))
    variance = squares * count / (count - 1) / total**2 + added_variance
    return mean, float(stdtrit(count - 1, 0.975)) * math.sqrt(variance)
