import pytest

from vlmfarm_core.spec import Quantization
from vlmfarm_engine.forecast import Sizes, forecast
from vlmfarm_engine.tracker import Tracker

SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
TILED = {"scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}}
SMOLVLM = Sizes.of(TILED | {"text_config": SMALL | {"vocab_size": 49280}}, 513_000_000)
GRANITE = Sizes.of(TILED | {"text_config": SMALL | {"vocab_size": 100352}, "tie_word_embeddings": True}, 515_000_000)
WHOLE_7B = Sizes.of({"text_config": {"vocab_size": 49216}}, 13_800_000_000)


@pytest.mark.parametrize(
    ("sizes", "recipe", "measured"),
    [
        (SMOLVLM, {"method": "auto"}, {"calibrate": 105, "compress": 42, "verify": 156}),
        (GRANITE, {"method": "auto"}, {"calibrate": 93, "compress": 51, "verify": 150}),
    ],
)
def test_the_long_stages_are_foreseen_as_they_were_measured(sizes, recipe, measured):
    seconds = forecast(sizes, Quantization(**recipe), has_bf16=True).seconds
    assert {stage: seconds[stage] for stage in measured} == pytest.approx(measured, rel=0.35)


def test_a_7b_job_is_not_half_done_when_its_first_layer_starts():
    events = []
    tracker = Tracker(events.append)
    tracker.expect(forecast(WHOLE_7B, Quantization(num_samples=8)).seconds)
    tracker.enter("compress", "")
    tracker.enter("publish", "")
    tracker.advance(1, "")
    assert 0.1 < events[0].progress < 0.35
    assert events[-1].progress == pytest.approx(1)


@pytest.mark.parametrize("config", [{}, {"text_config": {"hidden_size": "wide"}}, {"num_hidden_layers": -1}])
@pytest.mark.parametrize("weights_size", [0, 10**6])
def test_a_wrong_config_still_has_a_short_forecast(config, weights_size):
    expected = forecast(Sizes.of(config, weights_size), Quantization())
    assert 0 < sum(expected.seconds.values()) < 100
    assert 0 <= expected.pictures_share <= 1
