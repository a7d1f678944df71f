import pytest

from vlmfarm_core.manifest import StageTimings
from vlmfarm_core.spec import Quantization
from vlmfarm_engine.models.families import family_specs
from vlmfarm_engine.pipeline.cost_model import CostModel, correction_factors
from vlmfarm_engine.pipeline.model_sizes import ModelSizes
from vlmfarm_engine.pipeline.progress import ProgressTracker
from vlmfarm_engine.stages.verify.budget import CheckBudget
from vlmfarm_engine.system.hardware import Cpu

SMALL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMALL |= {"num_attention_heads": 9, "num_key_value_heads": 3}
TILED = {"model_type": "idefics3", "scale_factor": 4, "vision_config": {"image_size": 512, "patch_size": 16}}
SMOLVLM = ModelSizes.of(TILED | {"text_config": SMALL | {"vocab_size": 49280}}, 513_000_000)
GRANITE = ModelSizes.of(
    TILED | {"text_config": SMALL | {"vocab_size": 100352}, "tie_word_embeddings": True}, 515_000_000
)
LLAVA_7B = ModelSizes.of({"text_config": {"vocab_size": 32064}}, 14_100_000_000)  # It leaves its sizes to the defaults.
MISTRAL_7B = ModelSizes.of({"text_config": {"intermediate_size": 14336, "num_key_value_heads": 8}}, 15_100_000_000)
TINY = ModelSizes.of({"text_config": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}}, 1_100_000)


def costs(sizes, cores=2, has_bf16=False, **recipe):
    return CostModel(sizes, Quantization(**recipe), Cpu(cores, has_bf16))


def test_the_weights_of_grouped_attention_are_counted_exactly():
    assert SMOLVLM.layer_weights == 2 * 576 * 576 + 2 * 576 * 192 + 3 * 576 * 1536


def test_the_long_stages_are_foreseen_as_they_were_measured():
    seconds, measured = costs(GRANITE, has_bf16=True).seconds(), {"calibrate": 57, "compress": 47, "verify": 92}
    assert {stage: seconds[stage] for stage in measured} == pytest.approx(measured, rel=0.35)


def test_more_cores_shorten_the_parallel_stages_only():
    two, sixteen = (costs(LLAVA_7B, cores).seconds() for cores in (2, 16))
    assert (sixteen["compress"], sixteen["export"]) == (pytest.approx(two["compress"] / 8), two["export"])


def test_a_7b_job_is_not_half_done_when_its_first_layer_starts():
    events = []
    tracker = ProgressTracker(events.append)
    tracker.expect(costs(LLAVA_7B, num_samples=8).seconds())
    tracker.enter("compress", "")
    tracker.enter("publish", "")
    tracker.advance(1, "")
    assert 0.1 < events[0].progress < 0.35
    assert events[-1].progress == pytest.approx(1)


@pytest.mark.parametrize("config", [{}, {"text_config": {"hidden_size": "wide"}}, {"num_hidden_layers": -1}])
@pytest.mark.parametrize("model_type", [None, [], *family_specs()])
@pytest.mark.parametrize("stored_bytes", [0, 10**6])
def test_a_wrong_config_still_has_a_short_estimate(config, model_type, stored_bytes):
    expected = costs(ModelSizes.of(config | {"model_type": model_type, "vision_config": 7}, stored_bytes))
    assert 0 < sum(expected.seconds().values()) < 100
    assert 0 <= expected.pictures_share <= 1


def test_checking_shrinks_as_the_model_grows():
    budgets = [costs(sizes).check_budget for sizes in (TINY, SMOLVLM, LLAVA_7B)]
    assert budgets == [CheckBudget(False, (0, 1)), CheckBudget(False, (0,)), CheckBudget(True, (1,))]


def test_a_large_model_gets_the_usual_checks_on_a_large_machine():
    assert not costs(LLAVA_7B, cores=8).check_budget.is_reduced


@pytest.mark.parametrize("sizes", [LLAVA_7B, MISTRAL_7B])
def test_a_7b_model_is_placed_on_a_16_gb_node_but_not_with_nncf(sizes):
    assert 8e9 < costs(sizes).memory < 16e9 < costs(sizes, method="nncf").memory
    assert costs(sizes).disk > 2 * sizes.stored_bytes


def test_recorded_timings_correct_each_stage_and_outliers_do_not():
    def job(compress):
        return StageTimings(
            timings={"compress": compress, "verify": 5}, expected_timings={"compress": 10, "verify": 10}
        )

    restored, repaired, of_the_first_release = job(0.1), job(900), StageTimings(timings={"compress": 1e6})
    factors = correction_factors([job(30), job(30), job(30), restored, repaired, of_the_first_release])

    assert (factors["compress"], factors["verify"], factors["export"]) == (3, 0.5, 1)
    assert costs(SMOLVLM).seconds(factors)["compress"] == 3 * costs(SMOLVLM).seconds()["compress"]
    assert set(correction_factors([]).values()) == {1}
