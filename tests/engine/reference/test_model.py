import pytest
import torch

from tests.support.checkpoints import checkpoint
from vlmfarm_engine.cache import Cache
from vlmfarm_engine.calibrate.prompts import calibration_prompt, thinned
from vlmfarm_engine.families import open_family
from vlmfarm_engine.reference.batch import runs
from vlmfarm_engine.reference.model import FloatModel
from vlmfarm_engine.sample import Sample
from vlmfarm_engine.samples import builtin_checks


@pytest.fixture(scope="module", params=["llava", "qwen3_vl"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    with Cache(folder, 10**9) as cache:
        yield FloatModel(open_family(checkpoint(request.param)), cache, "key", folder)


@pytest.fixture(scope="module")
def prompts(model):
    return [model.embed(sample, 64) for sample in [*builtin_checks(2), Sample(["Name a colour."])]]


def test_batched_answers_are_the_greedy_ones(model, prompts):
    answers = model.answer(prompts, 12)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert model.logits([prompt], [answer])[0].argmax(-1).tolist() == answer


def test_answers_that_share_a_prompt_do_not_see_each_other(model, prompts):
    answers = model.draw_answers(prompts[:1], 3, 10, temperature=1.0)[0]
    assert len(set(map(tuple, answers))) == 3
    (batch,) = model.batches(prompts[:1], [answers])
    hidden = model.decoder.run(batch.embeds, batch.layout, batch.layer_inputs)
    for branch, answer in enumerate(answers, 1):
        alone = model.logits(prompts[:1], [answer])[0][1:]
        torch.testing.assert_close(
            model.decoder.logits(hidden[batch.layout.branches == branch]), alone, atol=1e-3, rtol=0
        )
    greedy = model.draw_answers(prompts, 3, 10, temperature=0)
    assert greedy == [[answer] * 3 for answer in model.answer(prompts, 10)]


def test_thinning_keeps_the_text_and_the_positions(prompts):
    prompt, thin = prompts[0], thinned(prompts[0], 3, seed=0)
    assert thin.is_image.sum() == 3 < prompt.is_image.sum()
    assert torch.equal(thin.embeds[~thin.is_image], prompt.embeds[~prompt.is_image])
    assert torch.equal(thin.positions[:, -1], prompt.positions[:, -1])


def test_calibration_sees_pictures_in_bf16_and_the_checks_never_do(model, monkeypatch):
    (sample,) = builtin_checks(1)
    monkeypatch.setenv("VLMFARM_BF16", "1")
    rounded, checked = calibration_prompt(model, 0, sample), thinned(model.embed(sample, 128), 128, seed=0)
    monkeypatch.setenv("VLMFARM_BF16", "0")
    exact = calibration_prompt(model, 0, sample)
    assert torch.equal(checked.embeds, exact.embeds)
    assert 0 < (rounded.embeds - exact.embeds).norm() < 0.02 * exact.embeds.norm()


def test_runs_cover_every_item_once():
    assert runs([3, 4, 9, 1, 1], 7) == [slice(0, 2), slice(2, 3), slice(3, 5)]
    assert runs([], 7) == []
