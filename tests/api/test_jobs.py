import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import api_client

BODY = {"model": "org/model"}


@pytest.fixture(params=["sqlite", "postgresql"])
def api(request, tmp_path):
    settings = {"max_queued_jobs": 10}
    if request.param == "postgresql":
        settings["database_url"] = request.getfixturevalue("postgres").new_database()
    client = api_client(tmp_path, **settings)
    yield client
    client.services.database.engine.dispose()


@pytest.fixture(scope="module")
def refusing_api(tmp_path_factory):
    return api_client(tmp_path_factory.mktemp("api"))


def test_a_job_is_accepted_and_says_that_no_worker_is_alive(api):
    answer = api.post("/jobs", json=BODY)

    assert answer.status_code == 202
    assert api.get(answer.headers["Location"]).json() == answer.json()
    assert (answer.json()["status"], answer.json()["waiting"]) == ("queued", "No worker is alive.")


def test_an_idempotency_key_replays_the_first_answer(api):
    def post(body):
        return api.post("/jobs", json=body, headers={"Idempotency-Key": "k"})

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(post, [BODY] * 8)
    api.post(f"{first.headers['Location']}/cancel")

    assert all((other.status_code, other.json()) == (202, first.json()) for other in [*others, post(BODY)])
    assert post(BODY | {"priority": 1}).status_code == 422
    assert len(api.get("/jobs").json()["items"]) == 1


def test_the_list_pages_and_filters(api):
    ids = [api.post("/jobs", json=BODY | {"name": "ab"[number % 2]}).json()["id"] for number in range(5)][::-1]
    api.post(f"/jobs/{ids[1]}/cancel")

    def listed(**parameters):
        page = api.get("/jobs", params=parameters).json()
        return [job["id"] for job in page["items"]], page["next"]

    assert listed(limit=3) == (ids[:3], ids[2])
    assert listed(name="a") == (ids[::2], None)
    assert listed(status="cancelled", model="org/model") == ([ids[1]], None)
    api.post(f"/jobs/{ids[2]}/cancel")
    api.delete(f"/jobs/{ids[2]}")
    assert listed(limit=2, after=ids[2]) == (ids[3:], None)


def test_only_fitting_changes_are_allowed(api):
    job = api.post("/jobs", json=BODY).headers["Location"]

    assert [api.post(f"{job}/retry").status_code, api.delete(job).status_code] == [409, 409]
    assert [api.post(f"{job}/cancel").json()["status"] for _ in range(2)] == ["cancelled"] * 2
    assert api.post(f"{job}/retry").json()["status"] == "queued"
    assert [event["kind"] for event in api.get(f"{job}/events").json()["items"]] == ["queued", "cancelled", "requeued"]
    assert api.get("/jobs/a%00b").status_code == 404


def test_a_full_queue_refuses(api):
    answers = [api.post("/jobs", json=BODY) for _ in range(11)]
    assert [answer.status_code for answer in answers] == [202] * 10 + [429]
    assert "VLMFARM_MAX_QUEUED_JOBS" in answers[-1].json()["detail"]


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        ('{"model": "a/b", "quantization": {"groupsize": 64}}', 422, "quantization.groupsize: unknown field"),
        ("{}", 422, "model: Field required"),
        ('{"model": ', 422, "not JSON"),
        ('{"model": "/etc"}', 422, "VLMFARM_SOURCE_ROOTS"),
        ('{"model": "http://127.0.0.1/model"}', 422, "addresses are not read"),
        ('{"model": "a/b", "name": "a\\u0000"}', 422, "name"),
        ('{"model": "a/b", "\\ud800": 1}', 422, "unicode"),
        ('{"model": "a/b", "metadata": {"x": NaN}}', 422, "metadata"),
        ('{"model": "a/b", "metadata": {"x": "\\ud800"}}', 422, "metadata"),
        ('{"model": "a/b", "metadata": {"x": ' + "[" * 20 + "]" * 20 + "}}", 422, "16 levels"),
        ('{"model": "a/b", "metadata": {"x": "' + "x" * 20_000 + '"}}', 422, "16384 bytes"),
        ('{"model": "a/b", "quantization": {"num_samples": 5000}}', 422, "1024"),
        (" " * 70_000, 413, "65536 bytes"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_input_is_a_problem_that_names_the_cause(refusing_api, content, status, words):
    answer = refusing_api.post("/jobs", content=content, headers={"Content-Type": "application/json"})

    assert (answer.status_code, answer.headers["Content-Type"]) == (status, "application/problem+json")
    assert words in answer.json()["detail"]
    assert refusing_api.get("/jobs").json()["items"] == []


def test_a_body_without_its_content_type_says_what_to_send(refusing_api):
    answer = refusing_api.post("/jobs", content='{"model": "a/b"}', headers={"Content-Type": "text/plain"})
    assert (answer.status_code, "application/json" in answer.json()["detail"]) == (415, True)


def test_the_api_imports_nothing_that_only_workers_install():
    check = (
        "import sys, vlmfarm_api.server; print(*{'torch', 'openvino', 'numpy', 'joblib', 'psutil'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).split() == []
