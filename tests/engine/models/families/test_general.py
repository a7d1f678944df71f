import shutil

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.inputs import refusal
from tests.support.jobs import run_job
from vlmfarm_core.errors import ErrorCode
from vlmfarm_engine.models.families.general.family import GeneralTorchModel
from vlmfarm_engine.stages.export.stage import ExportRunner


@pytest.fixture(autouse=True)
def no_export(monkeypatch):
    monkeypatch.setattr(ExportRunner, "call", lambda *_: pytest.fail("the export ran"))


def test_a_model_that_the_shared_code_runs_wrongly_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(GeneralTorchModel, "sees_whole_pictures", lambda *_: True)

    error = refusal(run_job, tmp_path, checkpoint("muse_glimmer"))

    assert error.code == ErrorCode.UNSUPPORTED_MODEL
    assert "differ from transformers'" in error.message


def test_no_chat_template_is_guessed(tmp_path):
    model = shutil.copytree(checkpoint("got_ocr2"), tmp_path / "model")
    (model / "chat_template.jinja").unlink()

    assert "no chat template" in refusal(run_job, tmp_path, model).message
