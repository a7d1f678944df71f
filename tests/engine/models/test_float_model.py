import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.checkpoints import checkpoint, float_export
from tests.support.inputs import builtin_checks
from vlmfarm_engine.models import attention, generation
from vlmfarm_engine.models.batching import split_by_total
from vlmfarm_engine.models.families.base.family import open_family
from vlmfarm_engine.models.float_model import answering
from vlmfarm_engine.models.float_model.model import FloatModel
from vlmfarm_engine.models.generation import generate
from vlmfarm_engine.models.graphs.compiled import EXACT
from vlmfarm_engine.models.runtimes.paged_conversion import converted_decoder
from vlmfarm_engine.models.runtimes.paged_stepper import PagedStepper
from vlmfarm_engine.samples.sample import Sample
from vlmfarm_engine.system.cache import Cache


@pytest.fixture(scope="module", params=["llava", "qwen3_vl", "qwen3_5_moe", "gemma4"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    with Cache(folder, 10**9) as cache:
        yield FloatModel(open_family(checkpoint(name)), "key", cache, folder)


@pytest.fixture(scope="module")
def prompts(model):
    return [model.embed(sample) for sample in [*builtin_checks(2), Sample(["Name a colour."])]]


def greedy(model, prompt, answer):
    """What a pass over the whole text predicts, with no help from the model's earlier answers."""
    (batch,) = model.batches([prompt], [[answer]])
    hidden = model.decoder.run(batch.embeds, batch.layout, batch.layer_inputs)
    return model.decoder.logits(hidden[batch.layout.predicts])


def exported_stepper(model, name):
    return PagedStepper(converted_decoder(open_family(float_export(name)), EXACT), model.decoder.look_up)


def test_batched_answers_are_the_greedy_ones(model, prompts):
    for prompt, answer in zip(prompts, model.answer(prompts, 12), strict=True):
        expected = greedy(model, prompt, answer)
        assert expected.argmax(-1).tolist() == answer
        other = [*answer[:3], answer[3] + 1, *answer[4:]]
        for tokens in (answer, answer[:5], other, [*answer, 7]):
            (logits,) = model.logits([prompt], [tokens])
            torch.testing.assert_close(logits, greedy(model, prompt, tokens), atol=1e-3, rtol=0)


def drafted_answers(model, prompts, drafter, monkeypatch, tmp_path):
    """Also gives the number of PyTorch's passes."""
    passes = []
    monkeypatch.setattr(model.decoder, "run", lambda *given, run=model.decoder.run: passes.append(1) or run(*given))
    monkeypatch.setattr(answering, "_TIE_NATS", 1e-6)
    answers = answering.greedy_answers(model.decoder, prompts, 60, drafter, tmp_path)
    return [answer.tokens.tolist() for answer in answers], len(passes) - len(prompts)


@pytest.mark.parametrize(("wrong_every", "most_passes"), [(1000, 3), (9, 20), (1, 59)])
def test_drafts_save_passes_and_never_change_an_answer(
    name, model, prompts, monkeypatch, tmp_path, wrong_every, most_passes
):
    expected, drafter, steps = model.answer(prompts, 60), exported_stepper(model, name), itertools.count(1)
    assert max(map(len, expected)) == 60

    def step(*given, real=drafter.step):
        return real(*given) * (1 if next(steps) % wrong_every else -1)

    monkeypatch.setattr(drafter, "step", step)
    answers, passes = drafted_answers(model, prompts, drafter, monkeypatch, tmp_path)

    assert answers == expected
    assert passes <= most_passes


def test_answers_that_share_a_prompt_do_not_see_each_other(name, model, prompts):
    answers = generate(exported_stepper(model, name), prompts[:1], [10], (), count=3, temperature=1.0)
    assert len(set(map(tuple, answers))) == 3
    states = [
        own
        for batch in model.batches(prompts[:1], [answers])
        for own in model.decoder.run(batch.embeds, batch.layout, batch.layer_inputs).split(batch.layout.parts[0])[1:]
    ]
    for own, answer in zip(states, answers, strict=True):
        alone = greedy(model, prompts[0], answer)[1:]
        torch.testing.assert_close(model.decoder.logits(own), alone, atol=1e-3, rtol=0)


@pytest.mark.parametrize("cache_bytes", [1, 2**30])
def test_answers_that_end_early_leave_the_others_as_they_were(name, model, prompts, monkeypatch, tmp_path, cache_bytes):
    whole = model.answer(prompts, 40)
    ends, limits = {whole[0][2], whole[2][9]}, [40, 35, 40]
    stops = [next((place + 1 for place, token in enumerate(answer) if token in ends), 40) for answer in whole]
    expected = [answer[: min(stop, limit)] for answer, stop, limit in zip(whole, stops, limits, strict=True)]
    monkeypatch.setattr(generation, "KV_CACHE_BYTES", cache_bytes)

    assert len(set(stops)) > 1
    monkeypatch.setattr(model.decoder, "end_tokens", frozenset(ends))
    for drafter in (None, exported_stepper(model, name)):
        own = answering.greedy_answers(model.decoder, prompts, 40, drafter, tmp_path)
        assert [answer.tokens.tolist()[:limit] for answer, limit in zip(own, limits, strict=True)] == expected
    twice = generate(exported_stepper(model, name), prompts, limits, ends, count=2)
    assert twice[::2] == twice[1::2] == expected


def test_the_scratch_files_of_a_batch_are_bounded_in_bytes(model, prompts, monkeypatch, tmp_path):
    sizes = []

    def answer(decoder, sequences, *rest, real=answering._answer):
        sizes.append(sum(part.nbytes for sequence in sequences for layer in sequence.cache for part in layer))
        real(decoder, sequences, *rest)

    monkeypatch.setattr(answering, "_answer", answer)
    answering.greedy_answers(model.decoder, prompts[:1], 4, None, tmp_path)
    monkeypatch.setattr(answering, "KV_CACHE_BYTES", 2.5 * (one := sizes.pop()))
    answering.greedy_answers(model.decoder, prompts[:1] * 5, 4, None, tmp_path)
    assert sizes == [2 * one, 2 * one, one]


@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"), [(1, 400, True), (700, 700, True), (90, 500, True), (1100, 1100, False)]
)
def test_attention_is_the_same_in_either_library(monkeypatch, intel, queries, keys, is_causal):
    monkeypatch.setattr(attention, "is_intel", lambda: intel)
    torch.manual_seed(0)
    query, (key, value) = torch.randn(1, 6, queries, 16), torch.randn(2, 1, 2, keys, 16)
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if is_causal else keys)
    expected = scaled_dot_product_attention(query, key, value, visible, scale=0.3, enable_gqa=True)

    torch.testing.assert_close(attention.attention(query, key, value, 0.3, is_causal), expected)
    with attention.FastAttention():
        given = None if visible.all() else visible
        actual = scaled_dot_product_attention(query, key, value, attn_mask=given, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(actual, expected)


def test_runs_cover_every_item_once():
    assert split_by_total([3, 4, 9, 1, 1], 7) == [slice(0, 2), slice(2, 3), slice(3, 5)]
    assert split_by_total([], 7) == []
