import pytest


@pytest.fixture(scope="module", autouse=True)
def short_answers(request):
    """A stand-in never ends its answers, so most of a job's time would go to them.

    A module that needs whole answers has the mark `whole_answers`. Jobs in other processes always have them.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("whole_answers"):
            for module in ("calibrate.sequences", "verify.float_answers"):
                patch.setattr(f"vlmfarm_engine.stages.{module}.ANSWER_TOKENS", 96)
        yield
