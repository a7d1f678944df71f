"""The client's commands, against a farm."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support.inputs import encoded, noise, write_files


def test_submit_wait_then_pull(connected, farm, tmp_path):
    model = farm.model(say="Mind this.")
    sent = connected("submit", model, "--wait", "--group-size", 64, "--name", "n", "--metadata", "team=a=b")

    job_id, bundle, *_ = sent.out.splitlines()
    job = farm.job(job_id)
    assert (sent.code, bundle) == (0, f"Bundle   {job['result']['uri']}")
    assert "Note: Mind this." in sent.err
    given = {"model": str(model), "name": "n", "metadata": {"team": "a=b"}, "quantization": {"group_size": 64}}
    assert job["spec"] == given
    assert connected("pull", job_id, "out").code == 0
    assert (tmp_path / "out/paged/é #1.xml").read_text() == "<net/>"
    assert "Mind this.\n" in connected("logs", job_id, "--follow").out
    assert json.loads(connected("logs", job_id, "--json").out.splitlines()[-1])["kind"] == "succeeded"
    assert connected("show", job_id, "--json").json() == job
    assert connected("delete", job_id).code == 0
    assert connected("show", job_id).code == 2


@pytest.mark.parametrize(("fault", "code"), [("invalid_model", 2), ("quality_not_met", 3), ("export_failed", 1)])
def test_the_exit_code_tells_why_a_job_failed_and_retry_runs_it_again(connected, farm, fault, code):
    sent = connected("submit", farm.model(faults=[fault], say="The cause."), "--wait", "--json")

    job_id = sent.json()["id"]
    assert sent.code == code
    assert f"failed ({fault}): The cause." in sent.err
    assert "its status is failed" in connected("pull", job_id, "out").err
    again = connected("retry", job_id, "--wait")
    assert again.code == 0
    assert "Status   succeeded" in again.out


def test_logs_tell_what_happened_even_if_the_engine_wrote_nothing(connected, farm):
    job_id = farm.wait(farm.submit(farm.model(faults=["invalid_model"])), "failed")["id"]

    assert connected("logs", job_id).out.endswith("failed    As scripted.\n")
    assert connected("logs", job_id, "--engine").out == ""


@pytest.mark.parametrize(
    ("words", "code"),
    [(["show", "abc"], "not_found"), (["jobs", "--limit", "0"], "invalid_request"), (["submit"], "invalid_request")],
)
def test_with_json_an_error_is_json(connected, words, code):
    outcome = connected(*words, "--json")

    assert (outcome.code, outcome.json()["error"]["code"]) == (2, code)
    assert outcome.json()["error"]["message"] in outcome.err


def test_rerun_keeps_the_options_and_the_feed_has_both_versions(connected, farm):
    spec = {"name": "rerun", "metadata": {"a": 1}, "quantization": {"group_size": 32, "sym": True}}
    old, new_model = farm.wait(farm.submit(parent="models:/old/1", **spec)), farm.model()

    new = connected("rerun", old["id"], new_model, "--group-size", 64, "--wait", "--json").json()

    assert new["spec"] == spec | {"model": str(new_model), "quantization": {"group_size": 64, "sym": True}}
    first, second = connected("models", "--name", "rerun", "--json").json()
    assert (second["version"], second["lineage"]["job_id"]) == (2, new["id"])
    _, row = connected("models", "--name", "rerun", "--after", first["cursor"]).out.splitlines()
    assert new["id"] in row
    for flags in (("--name", "rerun"), ("--search", "RERU", "--submitted-by", "VLMFARM_ADMIN_TOKEN")):
        assert [job["id"] for job in connected("jobs", *flags, "--json").json()] == [new["id"], old["id"]]


def test_a_batch_ends_in_one_table(connected, farm, tmp_path):
    speed = {"runtime": "", "prompt_tokens": 9, "first_token_seconds": 0.25, "tokens_per_second": 31.5, "memory": 1}
    good, bad = farm.model(manifest={"runtimes": [speed]}), farm.model(faults=["quality_not_met"])
    (tmp_path / "jobs.yaml").write_text(
        f"- {{model: {good}, name: one, group_size: 32}}\n- {{model: {bad}, name: two}}"
    )

    outcome = connected("submit", "--file", "jobs.yaml", "--wait")

    header, one, two = (re.split(r"\s{2,}", line) for line in outcome.out.splitlines()[2:])
    wanted = {"NAME": "one", "SIZE": "1.0 kB", "KL": "0.04 ± 0.01", "TOKENS/S": "31.5", "RECIPE": "group_size 32"}
    assert wanted.items() <= dict(zip(header, one, strict=True)).items()
    assert (outcome.code, two[1:3]) == (3, ["two", "quality_not_met"])


def test_cancel(connected, farm):
    job_id = connected("submit", farm.model(hold=True)).out.strip()

    assert "Status   cancelled" in connected("cancel", job_id).out
    assert connected("logs", job_id, "--follow", "--events").code == 6


def test_a_wrong_token_has_its_own_exit_code(connected, monkeypatch):
    monkeypatch.setenv("VLMFARM_TOKEN", "wrong")
    outcome = connected("jobs")

    assert (outcome.code, outcome.out) == (5, "")
    assert "VLMFARM_TOKEN" in outcome.err


def test_a_token_works_from_create_to_revoke(connected, farm, monkeypatch):
    here = ("--data-dir", farm.data_dir)
    monkeypatch.setenv("VLMFARM_TOKEN", connected("token", "create", "viewer", "--scope", "read", *here).out)

    assert connected("workers", "--json").json()[0]["slots"] == 1
    assert connected("submit", farm.model()).code == 5
    assert connected("token", "revoke", "viewer", *here).code == 0
    assert connected("workers").code == 5
    assert connected("token", "list", "--json", *here).json()[0]["revoked_at"]


def test_names_stay_text_on_one_line(connected, farm):
    model = farm.model(say="\x1b]0;title\x07", faults=["invalid_model"])
    job_id = farm.wait(farm.submit(model, name="[red]a[/red] :smile: \x9b2J\u2028b"), "failed")["id"]

    header, row = connected("jobs", "--model", model).out.splitlines()

    assert header.split()[:2] == ["ID", "STATUS"]
    assert row.startswith(job_id)
    assert row.endswith(r"[red]a[/red] :smile: \x9b2J b")
    for command in (["show"], ["logs"], ["logs", "--events"]):
        assert r"\x1b]0;title\x07" in connected(*command, job_id).out


def test_local_sets_are_uploaded_and_relative_paths_resolved(connected, farm, monkeypatch):
    model = farm.model()
    write_files(farm.sources, {"photos/a.png": encoded(noise(0)), "builtin/a.png": encoded(noise(1))})
    monkeypatch.chdir(farm.sources)

    def sent(*flags):
        return connected("submit", model.folder.name, "--json", *flags).json()["spec"]

    spec = sent("--dataset", "./photos", "--quality-dataset", "builtin")
    assert (spec["model"], spec["quality"]["dataset"]) == (str(model), "builtin")
    assert f"datasets/{spec['quantization']['dataset']}" in farm.stored_files()
    assert sent("--dataset", "photos", "--no-upload")["quantization"]["dataset"] == str(farm.sources / "photos")
    assert f"{farm.sources}/typo does not exist" in connected("submit", model, "--dataset", "./typo").err


def test_an_estimate_queues_nothing(connected, farm):
    model = farm.model()

    assert "a live one has the room" in connected("submit", model, "--estimate").out
    assert connected("jobs", "--model", model, "--json").json() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_batch_sent_twice_with_one_key_is_queued_once(connected, farm, encoding):
    model = farm.model()
    text = f"""
        defaults:
          model: ./{model.folder.name}
          quantization: {{group_size: 64, num_samples: 8}}
        jobs:
          - name: première
          - group_size: 32
            priority: 1
    """
    (farm.sources / "jobs.yaml").write_text(text, encoding=encoding, newline="\r\n")
    line = ("submit", "--file", farm.sources / "jobs.yaml", "--priority", 5, "--idempotency-key", encoding)

    first, second = connected(*line, "--wait", "--json").json()

    assert (first["name"], first["model"], first["status"]) == ("première", str(model), "succeeded")
    assert (second["priority"], second["spec"]["quantization"]) == (5, {"group_size": 32, "num_samples": 8})
    assert connected(*line).out.split() == [first["id"], second["id"]]


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("- model: org/b\n  groupsize: 64", "job 2: groupsize: no such option"),
        ("- name: no model", "job 2: model: Field required"),
        ("  model: org/b", "model is given twice"),
        ("- model: [", "not valid YAML"),
        ("- just text", "jobs.1"),
        ("- {model: org/b, quantization: 4, sym: true}", "job 2: quantization"),
        ("- {model: org/b, dataset: ./missing}", "missing does not exist"),
    ],
)
def test_a_faulty_batch_sends_nothing(connected, farm, tmp_path, rest, cause):
    model = farm.model()
    (tmp_path / "jobs.yaml").write_text(f"- model: {model}\n{rest}\n")

    outcome = connected("submit", "--file", "jobs.yaml")

    assert outcome.code == 2
    assert cause in outcome.err
    assert farm.get("/jobs", model=str(model))["items"] == []


def test_a_batch_that_the_farm_refuses_halfway_says_what_was_queued(connected, farm, tmp_path):
    (tmp_path / "jobs.yaml").write_text(f"- model: {farm.model()}\n- model: /elsewhere\n")

    outcome = connected("submit", "--file", "jobs.yaml", "--json")

    assert (outcome.code, len(outcome.json())) == (2, 1)
    assert "job 2: /elsewhere is outside" in outcome.err


@pytest.mark.usefixtures("connected")
def test_on_a_terminal_there_is_a_bar_and_ctrl_c_leaves_the_job_running(farm):
    model = farm.model(hold=True)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "vlmfarm", "submit", str(model), "--wait"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = b""
        while b"Layer 1 of 2" not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):  # how a terminal says that its program has ended
            while more := os.read(screen, 4096):
                shown += more
        job_id = process.stdout.read().strip()
    os.close(screen)

    assert process.returncode == 130
    assert "━" in shown.decode()
    assert f"vlmfarm cancel {job_id}" in shown.decode()
    model.release()
    farm.wait(job_id)
