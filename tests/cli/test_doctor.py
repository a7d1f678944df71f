from importlib import metadata

import pytest

from tests.support.services import free_port
from vlmfarm.diagnosis import diagnose
from vlmfarm_core.settings import load_settings


def by_subject(outcome):
    return {finding["subject"]: finding for finding in outcome.json()}


@pytest.fixture
def cluster(monkeypatch, postgres, valkey, s3_url):
    monkeypatch.setenv("VLMFARM_DATABASE_URL", postgres.new_database())
    monkeypatch.setenv("VLMFARM_BROKER_URL", valkey.new_database())
    monkeypatch.setenv("VLMFARM_STORE_URL", s3_url)
    monkeypatch.setenv("VLMFARM_SOURCE_ROOTS", f"{s3_url}/models")


@pytest.mark.usefixtures("cluster")
def test_it_asks_for_a_migration_and_then_passes_a_healthy_cluster(connected, seaweedfs):
    before = connected("doctor", "--json")
    assert before.code == 1
    assert [name for name, finding in by_subject(before).items() if finding["state"] == "fault"] == ["database"]
    assert "vlmfarm migrate" in by_subject(before)["database"]["detail"]

    assert connected("migrate").code == 0
    after = connected("doctor")

    assert after.code == 0, after.out
    assert "database-password" not in after.out
    assert "doctor-" not in str(seaweedfs.client.list_objects_v2(Bucket=seaweedfs.bucket).get("Contents"))


@pytest.mark.usefixtures("cluster")
def test_every_broken_service_is_named_with_its_fix_and_no_secret(run, monkeypatch, tmp_path):
    monkeypatch.setenv("VLMFARM_DATABASE_URL", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/x")
    monkeypatch.setenv("VLMFARM_BROKER_URL", f"redis://:hunter2@127.0.0.1:{free_port()}/0")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    monkeypatch.setenv("VLMFARM_SOURCE_ROOTS", str(tmp_path / "unmounted"))
    (tmp_path / "data").write_text("a file")
    monkeypatch.setattr(metadata, "version", lambda name: "0.1")

    outcome = run("doctor", "--json")

    fixes = {
        "data folder": "VLMFARM_DATA_DIR",
        "engine": "pip install",
        "farm": "VLMFARM_URL",
        "database": "VLMFARM_DATABASE_URL",
        "broker": "VLMFARM_BROKER_URL",
        "store": "AWS_SECRET_ACCESS_KEY",
        "source root": "VLMFARM_SOURCE_ROOTS",
    }
    assert outcome.code == 1
    assert "hunter2" not in outcome.out + outcome.err
    for subject, fix in fixes.items():
        assert fix in by_subject(outcome)[subject]["fix"]


@pytest.mark.usefixtures("run")
def test_a_new_machine_with_no_farm_running_has_no_fault():
    settings = load_settings()
    settings.model_fields_set.discard("url")  # stands for the default address, at which a real farm might listen

    states = {finding.subject: finding.state for finding in diagnose(settings)}

    assert states["farm"] == "note"
    assert "fault" not in states.values()
