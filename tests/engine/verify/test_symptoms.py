import pytest
import torch

from vlmfarm_engine.runtime.serving import Reply
from vlmfarm_engine.verify.symptoms import ends_in_loop, is_far_off, surprises


@pytest.mark.parametrize(
    ("tokens", "loops"),
    [
        ([7] * 12, True),
        ([1, 2, 3, *[4, 5] * 6], True),
        (list(range(8)) * 3, True),
        (list(range(8)) * 2, False),
        ([*range(20), 7, 7, 7, 7], False),
        ([*[7] * 20, 1, 2], False),
        ([], False),
    ],
)
def test_loops(tokens, loops):
    assert ends_in_loop(tokens) == loops


@pytest.mark.parametrize("spread", [0.01, 0.2, 3])
def test_near_ties_pass_and_arbitrary_tokens_do_not_however_flat_the_logits(spread):
    torch.manual_seed(0)
    logits = spread * torch.randn(24, 1000)

    def judged(tokens):
        return is_far_off(surprises(logits, Reply(tokens.tolist(), False, 0, 0), {0}), share=1 / 2)

    assert not judged((logits + 0.4 * spread * torch.randn_like(logits)).argmax(-1))
    assert judged(torch.randint(1000, (24,)))


def test_the_measured_error_excuses_its_own_choices_and_no_arbitrary_ones():
    """A deep untrained model in int4: logits with a deviation of 1.3, about half of which survives."""
    torch.manual_seed(0)
    logits, noise = 1.28 * torch.randn(2, 200, 49_000)
    rounded = 0.55 * logits + 0.835 * noise
    kl = float((logits.softmax(-1) * (logits.log_softmax(-1) - rounded.log_softmax(-1))).sum(-1).mean())

    def judged(tokens, kl):
        return is_far_off(surprises(logits, Reply(tokens.tolist(), False, 0, 0), {0}, kl), share=1 / 4)

    assert not judged(rounded.argmax(-1), kl)
    assert judged(rounded.argmax(-1), kl=0.01)  # the weights are good, so the runtime is at fault
    assert judged(torch.randint(49_000, (200,)), kl=100)


def test_the_measured_error_changes_nothing_among_a_trained_models_logits():
    logits, reply = torch.tensor([[20.0, 15.0, 0.0, 0.0, 0.0]]), Reply([1], False, 0, 0)
    assert surprises(logits, reply, {0}, kl=1).tolist() == surprises(logits, reply, {0}).tolist() == [1.25]


def test_an_ending_counts_as_the_likeliest_end_token():
    logits = torch.tensor([[-9.0, 9.0, 0.0, 0.0, 0.0]])
    empty = Reply([], True, 0, 0)
    assert surprises(logits, empty, {0, 1}).tolist() == [0]
    assert surprises(logits, empty, {0}).item() > 1
