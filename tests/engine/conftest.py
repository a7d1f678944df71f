import pytest

from vlmfarm_engine.models.prompt import ANSWER_TOKENS


def _limit_answers(patch, tokens):
    for module in ("calibrate.sequences", "verify.float_answers"):
        patch.setattr(f"vlmfarm_engine.stages.{module}.ANSWER_TOKENS", tokens)


@pytest.fixture(scope="module", autouse=True)
def short_answers():
    """A stand-in never ends its answers, so they would take most of a job's time. Other processes keep whole ones."""
    with pytest.MonkeyPatch.context() as patch:
        _limit_answers(patch, 96)
        yield


@pytest.fixture
def whole_answers(monkeypatch):
    """Use it with a cache of the test's own."""
    _limit_answers(monkeypatch, ANSWER_TOKENS)
