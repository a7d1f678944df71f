from vlmfarm_core.manifest import Quality
from vlmfarm_core.spec import QualityTarget
from vlmfarm_engine.pipeline.repair import judge_trial
from vlmfarm_engine.stages.verify.accuracy import measure_accuracy
from vlmfarm_engine.stages.verify.quality import Measurement
from vlmfarm_engine.stages.verify.verdicts import Requirements

PAGE = " ".join(map(str, range(100)))


def judged(answers, passes_gate=True):
    """The float model leaves out half of the first of four pages."""
    quality = Quality(kl=0.02, kl_error=0.001, top1=0.95, samples=4, tokens=400, verdict="good")
    quality.accuracy = measure_accuracy("word_error", [[PAGE]] * 4, [PAGE[:150], PAGE, PAGE, PAGE], answers)
    return judge_trial(Measurement(quality, [], [], passes_gate), Requirements(QualityTarget(max_accuracy_drop=0.005)))


def test_beating_the_float_model_on_one_sample_pays_for_no_mistakes_on_the_others():
    assert judged([PAGE] * 4).passed
    assert not judged([PAGE, *[PAGE.replace("50 51", "x y")] * 3]).passed


def test_a_mix_that_fails_only_the_gate_is_not_taken_and_rules_out_no_other():
    assert judged([PAGE] * 4, passes_gate=False) == (0.02, False, False)
