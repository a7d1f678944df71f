import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import checkpoint
from tests.support.farm import QUICK_ENGINE, QuickModel
from tests.support.services import free_port, wait_until


def test_the_demo_ends_with_a_bundle_and_its_answer(run, monkeypatch, tmp_path):
    # An operator's own farm is left alone.
    monkeypatch.setenv("VLMFARM_DATABASE_URL", f"postgresql://127.0.0.1:{free_port()}/production")
    before = set(psutil.Process().children(recursive=True))

    outcome = run("demo", checkpoint("llava"), "--num-samples", 4)

    assert outcome.code == 0, outcome.err
    fields = {line[:9].strip(): line[9:] for line in outcome.out.splitlines()}
    manifest = json.loads(Path(fields["Bundle"], "manifest.json").read_text())
    assert fields["Quality"].startswith(f"KL {manifest['quality']['kl']:.3g} ")
    assert " export " in outcome.err
    assert set(psutil.Process().children(recursive=True)) <= before
    assert list((tmp_path / "data/scratch").iterdir()) == []

    again = run("ask", fields["Bundle"], "--image", fields["Picture"], fields["Question"], "--max-new-tokens", 64)
    assert again.out.strip() == outcome.out.partition("\nAnswer   ")[2].strip() != ""


def test_a_failed_demo_names_the_cause_and_keeps_the_log(run, monkeypatch, tmp_path):
    monkeypatch.setenv("VLMFARM_ENGINE_COMMAND", json.dumps(QUICK_ENGINE))

    outcome = run("demo", QuickModel(tmp_path, faults=["invalid_model"], say="The cause."))

    assert outcome.code == 2
    assert "(invalid_model): The cause." in outcome.err
    assert "The cause." in next((tmp_path / "data/demo").glob("*.log")).read_text()


@pytest.mark.usefixtures("run")
def test_a_killed_demo_leaves_no_process(tmp_path):
    model = QuickModel(tmp_path, hold=True)
    environment = os.environ | {"VLMFARM_ENGINE_COMMAND": json.dumps(QUICK_ENGINE)}
    with subprocess.Popen([sys.executable, "-m", "vlmfarm", "demo", str(model)], env=environment) as demo:
        try:
            model.wait_for_run()
            processes = psutil.Process(demo.pid).children(recursive=True)
        finally:
            demo.kill()

    assert len(processes) >= 2
    wait_until(lambda: not any(map(is_alive, processes)), "the farm's end")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
