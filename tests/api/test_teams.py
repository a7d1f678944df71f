import hashlib
import json
import re

import pytest

from tests.support.inputs import encoded, noise, zipped
from tests.support.ledger import Ledger
from vlmfarm_storage.records import teams, views, waiting, workers
from vlmfarm_storage.records.tokens import revoke_token

PART = b"weights"
SHA256 = hashlib.sha256(PART).hexdigest()
LISTING = {"files": [{"path": "model.safetensors", "size": len(PART), "parts": [SHA256]}]}
SET = zipped({"a.png": encoded(noise(1))})
HOOK = {"webhook_urls": ["http://127.0.0.1:1/"], "webhook_secret": ["whsec_" + "A" * 44]}


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger(request, tmp_path):
    server = {"database_url": request.getfixturevalue("postgres").new_database()} if request.param != "sqlite" else {}
    places = {
        "store_url": str(tmp_path / "store"),
        "source_roots": [f"{tmp_path}/models/{{team}}", f"{tmp_path}/store"],
    }
    with Ledger(tmp_path / "data", mlflow_url="http://127.0.0.1:1", **HOOK, **server, **places) as ledger:
        yield ledger


def feed(ledger, who, **filters):
    return [
        (it["name"], it["version"]) for it in ledger.http.get("/models", headers=who, params=filters).json()["items"]
    ]


def test_no_route_shows_or_changes_what_another_team_has(ledger):
    http, ann, ops = ledger.http, ledger.token("ann", team="red"), ledger.token("ops", "admin")
    bob = ledger.token("bob", "admin", team="blue")
    dataset = http.post("/datasets", content=SET, headers=ann).json()["id"]
    http.put(f"/checkpoints/parts/{SHA256}", content=PART, headers=ann)
    checkpoint = http.post("/checkpoints", json=LISTING, headers=ann).json()["id"]
    job_id, running = ledger.succeed(who=ann, name="secret"), ledger.start(ann).job_id
    http.post("/jobs", json={"model": "org/secret"}, headers=ann)
    workers.report(
        ledger.database, "worker", 60, host="", cpu="", instruction_sets=[], cores=1, memory=1, disk=1, slots=1
    )
    delivery = http.get(f"/jobs/{job_id}", headers=ann).json()["deliveries"][0]["id"]
    reads = [
        f"/jobs/{job_id}",
        "/jobs",
        "/models",
        "/results?model=org/tiny",
        "/datasets",
        "/checkpoints",
        "/workers",
        f"/checkpoints/parts/{SHA256}",
    ]
    before = [http.get(path, headers=ann).raise_for_status().text for path in reads]
    secrets = re.compile("|".join([job_id, running, dataset, checkpoint, "secret", "red\\b"]))
    assert all(secrets.search(text) for text in before[:-1])

    creating = {"POST /jobs", "POST /jobs/estimate", "POST /datasets", "POST /checkpoints", "POST /hooks/mlflow"}
    creating.add("PUT /checkpoints/parts/{sha256}")
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        names = {"job_id": job_id, "delivery_id": delivery, "path": "manifest.json", "sha256": SHA256}
        url = path.format(**names, upload_id=dataset if "datasets" in path else checkpoint)
        for method in (method for method in map(str.upper, operations) if f"{method} {path}" not in creating):
            answer = http.request(method, url, headers=bob, params={"model": "org/tiny"} if url == "/results" else {})
            if url != path or path == "/metrics":
                assert answer.status_code == 404, (method, path)
            else:
                assert (answer.status_code, secrets.search(answer.text)) == (200, None), path

    assert http.get(f"/jobs/{job_id}/events", headers=bob | {"Accept": "text/event-stream"}).status_code == 404
    assert http.get("/jobs", params={"team": "red"}, headers=bob).json()["items"] == []
    assert http.get("/results/models", headers=bob).json()["items"] == []
    summary = http.get("/queue", headers=bob).json()
    assert (sum(summary["counts"].values()), summary["oldest_queued_seconds"]) == (0, 0)
    assert http.post("/checkpoints", json=LISTING, headers=bob).status_code == 422
    for body in ({"model": checkpoint}, {"model": "org/tiny", "quality": {"dataset": dataset}}):
        for route in ("/jobs", "/jobs/estimate"):
            assert "or not with this token" in http.post(route, json=body, headers=bob).json()["detail"]
        assert http.post("/jobs/estimate", json=body | {"revision": ".."}, headers=ops).status_code == 422
    assert [http.get(path, headers=ann).text for path in reads] == before
    assert http.get(f"/jobs/{job_id}", headers=ops).json()["team"] == "red"


def test_a_team_reads_only_its_own_folder_and_no_stored_bundle(ledger, tmp_path):
    red, teamless = ledger.token("ann", team="red"), ledger.token("ci")
    for folder, status in {
        "models/red/a": 202,
        "models/blue/a": 422,
        "models/redder": 422,
        "store/bundles/x": 422,
    }.items():
        answers = [
            ledger.http.post("/jobs", json={"model": f"{tmp_path}/{folder}"}, headers=who) for who in (red, teamless)
        ]
        assert [answer.status_code for answer in answers] == [status, 202]


def test_teams_share_no_name_and_no_result(ledger):
    red, blue, teamless = ledger.token("ann", team="red"), ledger.token("bob", team="blue"), ledger.token("ci")
    jobs = [ledger.succeed(who=who, name="vlm") for who in (teamless, red, blue, red)]

    assert feed(ledger, teamless) == [("vlm", 1), ("red.vlm", 1), ("blue.vlm", 1), ("red.vlm", 2)]
    assert feed(ledger, teamless, name="vlm") == [("vlm", 1)]
    assert (
        feed(ledger, blue) == feed(ledger, blue, name="vlm") == feed(ledger, blue, name="blue.vlm") == [("blue.vlm", 1)]
    )
    fingerprint = json.dumps({"model": "org/tiny", "name": "vlm"})
    assert [views.latest_result(ledger.database, fingerprint, team).id for team in ("", "blue")] == jobs[::2]


def test_a_tokens_name_takes_nothing_to_another_team(ledger):
    def submit(who):
        return ledger.http.post("/jobs", json={"model": "org/tiny"}, headers=who | {"Idempotency-Key": "k"}).json()[
            "id"
        ]

    first = submit(ledger.token("ci", team="red"))
    revoke_token(ledger.database, "ci")
    assert submit(ledger.token("ci", team="blue")) != first


def test_a_held_result_reaches_no_feed_or_registry_until_it_is_released(ledger):
    ann, tests, other = (
        ledger.token(name, team=team) for name, team in (("ann", "red"), ("ci", "red"), ("bob", "blue"))
    )
    ledger.succeed(who=other)
    lease = ledger.start(ann, hold=True, name="vlm")
    url = f"/jobs/{lease.job_id}"
    assert ledger.http.post(f"{url}/release", headers=ann).status_code == 409
    ledger.publish(lease)

    def told(job):
        return [(it["target"].split()[0], it["event"]) for it in job["deliveries"]]

    job = ledger.http.get(url, headers=ann).json()
    assert (job["status"], job["held"], told(job), feed(ledger, ann)) == (
        "succeeded",
        True,
        [("webhook", "job.held")],
        [],
    )
    assert ledger.http.get(f"{url}/artifacts/manifest.json", headers=tests).status_code == 200

    for _ in range(2):
        job = ledger.http.post(f"{url}/release", headers=tests).json()
        assert (job["held"], feed(ledger, ann)) == (False, [("red.vlm", 1)])
        assert told(job)[1:] == [("webhook", "job.succeeded"), ("mlflow", "job.succeeded")]


def test_one_teams_full_queue_refuses_no_other(ledger):
    red, blue = ledger.token("ann", team="red"), ledger.token("bob", team="blue")
    teams.set_quotas(ledger.database, "red", max_queued_jobs=1)
    answers = [ledger.http.post("/jobs", json={"model": "org/tiny"}, headers=who) for who in (red, red, blue, blue)]
    assert [answer.status_code for answer in answers] == [202, 429, 202, 202]


def test_a_team_at_its_quota_of_bytes_can_store_and_start_nothing_until_it_deletes(ledger):
    http, red = ledger.http, ledger.token("ann", team="red")
    done = ledger.succeed(who=red)
    queued = http.post("/jobs", json={"model": "org/tiny"}, headers=red).json()["id"]
    waiting.set_size(ledger.database, queued, None)
    [usage] = teams.list_teams(ledger.database)
    teams.set_quotas(ledger.database, "red", max_stored_bytes=usage.stored_bytes + len(PART))

    assert http.put(f"/checkpoints/parts/{SHA256}", content=PART, headers=red).status_code == 204
    assert http.post("/checkpoints", json=LISTING, headers=red).status_code == 201
    for refused in (
        http.post("/datasets", content=SET, headers=red),
        http.post("/jobs", json={"model": "a/b"}, headers=red),
    ):
        assert (refused.status_code, refused.json()["code"]) == (507, "quota_exceeded")
    assert waiting.next_that_fits(ledger.database, 1, 1) is None

    assert http.delete(f"/jobs/{done}", headers=red).status_code == 204
    assert waiting.next_that_fits(ledger.database, 1, 1).id == queued
