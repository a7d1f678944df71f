"""Against a real MLflow server."""

import base64
import hmac
import json
import time
from pathlib import Path

import pytest

from tests.support.checkpoints import checkpoint
from tests.support.farm import Farm, kill
from tests.support.inputs import noise
from tests.support.ledger import Ledger
from tests.support.programs import program_or_skip
from tests.support.registries import Gateway, Mlflow, deliveries, replay
from tests.support.services import wait_until
from vlmfarm_storage.objects import open_store

SECRET = "a secret that MLflow shares"


@pytest.fixture(scope="module")
def mlflow():
    with Mlflow(program_or_skip("mlflow", "mlflow")) as server:
        yield server


@pytest.fixture
def gateway(mlflow):
    with Gateway(mlflow) as gateway:
        yield gateway


def rule_settings(url, rules):
    return {"mlflow_url": url, "mlflow_rules": json.dumps(rules), "mlflow_webhook_secret": SECRET}


def aliased(mlflow, name):
    return mlflow.call("GET", "registered-models/alias", name=name, alias="candidate")["model_version"]["version"]


def test_each_result_is_one_tagged_version_and_the_alias_only_moves_on(tmp_path, mlflow, s3_url):
    name, registered = 'team/it\'s: "new"', 'team-it\'s- "new"'
    with Ledger(tmp_path, store_url=s3_url, mlflow_url=mlflow.url, mlflow_alias="candidate") as ledger:
        first, second = ledger.succeed(name=name), ledger.succeed(name=name)
        shared, failed = ledger.succeed(first, name=name), ledger.fail(name=name)
        ledger.deliver()
        replay(ledger, first, ledger.job(first)["deliveries"][0])
        ledger.deliver()
        details = [
            [each["detail"] for each in ledger.job(job)["deliveries"]] for job in (first, second, shared, failed)
        ]
        uri = ledger.job(first)["result"]["uri"]
    assert details == [[f"models:/{registered}/{number}"] for number in (1, 2, 1)] + [[]]
    one, _ = mlflow.versions(registered)
    assert one["source"] == uri
    tags = {"job": first, "source": "org/tiny", "revision": "0", "family": "quick", "kl": "0.04", "top1": "0.9"}
    assert {key: one["tags"][f"vlmfarm.{key}"] for key in tags} == tags
    assert aliased(mlflow, registered) == "2"


def test_a_team_moves_only_its_own_alias(tmp_path, mlflow):
    with Ledger(tmp_path, mlflow_url=mlflow.url, mlflow_alias="candidate") as ledger:
        ops, red = ledger.token("ops", "admin"), ledger.token("ann", team="red")
        for who, name in ((ops, "search"), (ops, "red.theirs"), (red, "search"), (red, "search"), (red, "theirs")):
            last = ledger.succeed(who=who, name=name)
            ledger.deliver()
        [refused] = ledger.http.get(f"/jobs/{last}", headers=red).json()["deliveries"]
    assert [aliased(mlflow, name) for name in ("search", "red.search", "red.theirs")] == ["1", "2", "1"]
    assert (refused["status"], "not of this job's team" in refused["detail"]) == ("failed", True)


def test_after_an_outage_versions_arrive_once_and_in_order(tmp_path, mlflow, gateway):
    with Ledger(tmp_path, mlflow_url=gateway.url, retry_seconds=100) as ledger:
        gateway.is_down = True
        first = ledger.succeed(name="outage")
        ledger.deliver()
        gateway.is_down = False
        second = ledger.succeed(name="outage")
        ledger.deliver()
        job = ledger.job(first)
        assert (job["status"], job["deliveries"][0]["status"], mlflow.versions("outage")) == (
            "succeeded",
            "pending",
            [],
        )
        assert "HTTP 502" in job["deliveries"][0]["detail"]
        replay(ledger, first, job["deliveries"][0])
        ledger.deliver()
    assert [version["tags"]["vlmfarm.job"] for version in mlflow.versions("outage")] == [first, second]


def test_a_twin_from_a_late_request_is_removed(tmp_path, mlflow, gateway):
    with Ledger(tmp_path, mlflow_url=gateway.url) as ledger:
        tags = [{"key": "vlmfarm.result", "value": ledger.succeed(name="twin")}]
        gateway.after_create = lambda: mlflow.register("twin", "s3://bucket/bundle/", tags=tags)
        ledger.deliver()
    assert [version["version"] for version in mlflow.versions("twin")] == ["1"]


def test_a_new_version_becomes_one_job_and_one_child_even_if_the_farm_dies_registering_it(tmp_path, mlflow, gateway):
    rules = [{"models": "*", "job": {"model": "{source}/model", "quantization": {"group_size": 64}}}]
    settings = rule_settings(gateway.url, rules) | {"admin_token": "t" * 16, "mlflow_alias": "candidate"}
    with Farm(tmp_path, lease_seconds=5, **settings) as farm, mlflow.calling(farm, SECRET):
        experiment = mlflow.call("POST", "experiments/create", name="tuning", artifact_location=farm.sources.as_uri())
        run = mlflow.call("POST", "runs/create", **experiment)["run"]["info"]["run_id"]
        logged = farm.sources / run / "artifacts" / "tuned"
        logged.mkdir(parents=True)
        farm.model().folder.rename(logged / "model")

        gateway.after_create = lambda: kill(farm.api)
        mlflow.register("vlm", f"runs:/{run}/tuned", run_id=run)
        wait_until(lambda: farm.api.poll() is not None, "the crash")
        assert len(mlflow.versions("vlm-int4")) == 1
        farm.start_api()

        [job] = farm.get("/jobs")["items"]
        [delivery] = deliveries(farm, job["id"])
        assert (delivery["attempts"], delivery["detail"]) == (2, "models:/vlm-int4/1")
        assert (job["model"], job["spec"]["quantization"]) == (str(logged / "model"), {"group_size": 64})
        [child] = mlflow.versions("vlm-int4")
        assert (child["tags"]["vlmfarm.parent"], aliased(mlflow, "vlm-int4")) == ("models:/vlm/1", "1")
        assert open_store(child["tags"]["vlmfarm.uri"]).exists("manifest.json")
        assert len(farm.get("/jobs")["items"]) == 1


def test_a_registered_checkpoint_is_compressed_and_the_manuals_script_finds_it_and_gets_an_answer(
    tmp_path, mlflow, cluster, s3_url, monkeypatch
):
    source, store = checkpoint("llava"), open_store(s3_url)
    for file in source.iterdir():
        store.put_file(file.name, file)
    rules = [{"models": "my-vlm", "job": {"quantization": {"num_samples": 2, "method": "fast"}}}]
    settings = rule_settings(mlflow.url, rules) | {"source_roots": s3_url, "mlflow_alias": "candidate"}
    with Farm(tmp_path, cluster, real_engine=True, **settings) as farm, mlflow.calling(farm, SECRET):
        mlflow.register("my-vlm", s3_url)
        [job] = wait_until(lambda: farm.get("/jobs")["items"], "the job")
        farm.wait(job["id"], timeout=800)
        deliveries(farm, job["id"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.url)
    noise(0).save("photo.jpg")
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    exec(manual.split("```python")[1].split("```")[0], script := {})
    assert script["answer"].texts[0]


@pytest.fixture
def inbound(tmp_path, mlflow):
    rules = [{"models": "vlm-*", "job": {"name": "{name}.v{version}", "priority": 5}}, {"models": "*-vl"}]
    settings = rule_settings(mlflow.url, rules)
    places = {
        "source_roots": ["s3://bucket/models", str(tmp_path)],
        "mlflow_artifacts_destination": "s3://bucket/models",
    }
    with Ledger(tmp_path, **settings, **places) as ledger:
        yield ledger


def send(ledger, secret=SECRET, age=0, action="created", **changes):
    data = {"name": "vlm-a", "version": "3", "source": "s3://bucket/models/a", "tags": {}} | changes
    body = json.dumps({"entity": "model_version", "action": action, "data": data}).encode()
    delivery, sent = str(time.time_ns()), str(int(time.time() - age))
    digest = base64.b64encode(hmac.digest(secret.encode(), f"{delivery}.{sent}.".encode() + body, "sha256")).decode()
    signed = {"delivery-id": delivery, "timestamp": sent, "signature": f"v1,{digest}"}
    headers = {f"x-mlflow-{name}": value for name, value in signed.items()} | {"content-type": "application/json"}
    return ledger.http.post("/hooks/mlflow", content=body, headers=headers)


def test_a_name_and_version_key_the_job(inbound):
    first, again, later = send(inbound).json(), send(inbound).json(), send(inbound, version="4").json()
    assert first["id"] == again["id"] != later["id"]
    assert (first["name"], first["priority"], first["spec"]["parent"]) == ("vlm-a.v3", 5, "models:/vlm-a/3")
    proxied = send(inbound, name="{source}-vl", source="mlflow-artifacts:/1/run/artifacts/m/").json()
    assert (proxied["name"], proxied["model"]) == ("{source}-vl-int4", "s3://bucket/models/1/run/artifacts/m")


def test_a_version_that_points_at_another_is_followed(inbound, mlflow):
    mlflow.register("original", "s3://bucket/models/original")
    version = mlflow.register("vlm-copy", "models:/original/1")
    answer = send(inbound, **{key: version[key] for key in ("name", "version", "source")})
    assert answer.json()["model"] == "s3://bucket/models/original"


def test_nothing_else_makes_a_job(inbound):
    answers = [
        (send(inbound, secret="another"), 401),
        (send(inbound, age=400), 401),
        (inbound.http.post("/hooks/mlflow", json={}), 401),
        (send(inbound, action="deleted"), 204),
        (send(inbound, name="unlisted"), 204),
        (send(inbound, tags={"vlmfarm.result": "1"}), 204),
        (send(inbound, source=inbound.services.store.uri("bundles/job-1")), 204),
        (send(inbound, source="s3://bucket/private/a"), 422),
        (send(inbound, source="https://host.invalid/a"), 422),
        (send(inbound, name="vlm-" + "a" * 250), 422),
        (send(inbound, version=None), 422),
    ]
    assert [answer.status_code for answer, _ in answers] == [status for _, status in answers]
    assert inbound.http.get("/jobs").json()["items"] == []


def test_a_model_that_is_deleted_and_made_again_gets_a_new_job(tmp_path, mlflow):
    with Farm(tmp_path, **rule_settings(mlflow.url, [{"models": "remade"}])) as farm, mlflow.calling(farm, SECRET):
        experiment = mlflow.call("POST", "experiments/create", name="remade", artifact_location=farm.sources.as_uri())
        run = mlflow.call("POST", "runs/create", **experiment)["run"]["info"]["run_id"]
        (logged := farm.sources / run / "artifacts").mkdir(parents=True)
        farm.model().folder.rename(logged / "model")
        for count in (1, 2):
            assert mlflow.register("remade", f"runs:/{run}/model", run_id=run)["version"] == "1"
            wait_until(lambda count=count: len(farm.get("/jobs")["items"]) == count, f"job {count}")
            mlflow.call("DELETE", "registered-models/delete", name="remade")


def test_a_deleted_bundle_is_not_registered(tmp_path, mlflow):
    with Ledger(tmp_path, mlflow_url=mlflow.url) as ledger:
        gone, first = ledger.succeed(name="gone"), ledger.succeed(name="kept")
        ledger.succeed(first, name="other")
        for job in (gone, first):
            ledger.http.delete(f"/jobs/{job}")
        ledger.deliver()
    assert [len(mlflow.versions(name)) for name in ("gone", "kept", "other")] == [0, 1, 1]
