import pytest
import torch

from vlmfarm_engine.models.divergence import compare_logits
from vlmfarm_engine.stages.verify.intervals import ratio_with_error


def test_kl_and_first_choices_are_summed_over_all_tokens():
    torch.manual_seed(0)
    expected = 4 * torch.randn(150, 500) + 20
    actual = expected + 0.3 * torch.randn_like(expected)
    p, q = (torch.distributions.Categorical(logits=side) for side in (expected, actual))

    divergence, same_choices = compare_logits(expected, actual)

    assert divergence == pytest.approx(float(torch.distributions.kl_divergence(p, q).sum()), rel=1e-4)
    assert same_choices == (p.mode == q.mode).sum() < 150


def test_the_interval_covers_the_mean_when_the_tokens_of_a_sample_move_together():
    torch.manual_seed(0)
    sums = (torch.randn(600, 6, 1) + 0.3 * torch.randn(600, 6, 40)).sum(-1)
    trials = [ratio_with_error(trial, [40] * 6) for trial in sums.tolist()]
    assert sum(abs(mean) <= error for mean, error in trials) / len(trials) == pytest.approx(0.95, abs=0.025)
