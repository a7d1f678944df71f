import math

import pytest
import torch

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_engine.verify.quality import QualityMeter, mean_with_error


class Fixed:
    """A model whose samples are their own logits."""

    def embed(self, sample, image_tokens):
        return sample

    def answer(self, prompts, max_tokens):
        return [logits.argmax(-1).tolist() for logits in prompts]

    def logits(self, prompts, answers):
        return prompts


def test_kl_and_top1_are_means_over_all_tokens():
    torch.manual_seed(0)
    expected = [4 * torch.randn(tokens, 500) + 20 for tokens in (2, 40, 9)]
    actual = [logits + 0.3 * torch.randn_like(logits) for logits in expected]
    p, q = (torch.distributions.Categorical(logits=torch.cat(side)) for side in (expected, actual))

    quality = QualityMeter(Fixed(), expected).score(actual)

    assert quality.kl == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), rel=1e-3)
    assert quality.top1 == pytest.approx(float((p.mode == q.mode).float().mean()))
    assert (quality.samples, quality.tokens) == (3, 51)


def test_logits_that_are_not_finite_never_score_well():
    good, bad = torch.zeros(2, 5), torch.full((2, 5), math.nan)
    assert QualityMeter(Fixed(), [good]).score([bad]).kl == math.inf
    with pytest.raises(VlmfarmError, match="float model itself"):
        QualityMeter(Fixed(), [bad])


def test_the_interval_covers_the_mean_when_the_tokens_of_a_sample_move_together():
    torch.manual_seed(0)
    trials = [mean_with_error([torch.randn(1) + 0.3 * torch.randn(40) for _ in range(6)]) for _ in range(600)]
    assert sum(abs(mean) <= error for mean, error in trials) / len(trials) == pytest.approx(0.95, abs=0.025)
