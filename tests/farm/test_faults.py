"""Real faults on PostgreSQL, Valkey and SeaweedFS, with an API and two workers in processes of their own."""

import json
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
import redis

from tests.support.farm import Farm, frozen, kill, open_request
from tests.support.services import wait_until
from vlmfarm_core.jobs import ENDED

LEASE = 8


@pytest.fixture(scope="module")
def running_farm(tmp_path_factory, cluster):
    settings = {"lease_seconds": LEASE, "visibility_timeout_seconds": 1, "max_attempts": 3}
    with Farm(tmp_path_factory.mktemp("farm"), cluster, workers=2, **settings) as farm:
        yield farm


@pytest.fixture
def farm(running_farm):
    """After each fault, every job has ended once and nothing is left over."""
    farm = running_farm
    yield farm
    for server in farm.cluster:
        server.start()
    farm.workers = [worker for worker in farm.workers if worker.poll() is None]
    while len(farm.workers) < 2:
        farm.start_worker()
    farm.wait_for_workers(2)
    farm.assert_tidy()
    for job in farm.get("/jobs", limit=1000)["items"]:
        assert [event["kind"] for event in farm.events(job["id"], *ENDED)] == [job["status"]]


def held_job(farm, **script):
    model = farm.model(hold=True, child=True, **script)
    job_id = farm.submit(model)
    return model, job_id, model.wait_for_run()


def causes_of_retries(farm, job_id):
    return [event["message"].partition(":")[0] for event in farm.events(job_id, "requeued")]


def messages(farm):
    return redis.Redis.from_url(farm.settings["broker_url"])


@contextmanager
def frozen_workers(farm):
    with frozen(*farm.workers):
        wait_until(lambda: all("b" not in each["flags"] for each in messages(farm).client_list()), "BRPOP to end")
        yield


def job_with_its_message_waiting(farm, model=None):
    job_id = farm.submit(model)
    return job_id, wait_until(lambda: [it for it in messages(farm).lrange("vlmfarm", 0, -1) if job_id.encode() in it])[
        0
    ]


def test_each_step_of_a_job_is_a_celery_task(farm):
    with messages(farm) as client, client.monitor() as monitor:
        job_id = farm.wait(farm.submit())["id"]
        pushed = (line["command"] for line in monitor.listen() if line["command"].startswith("LPUSH"))
        tasks = (re.search(r'"task": "vlmfarm.(\w+)"', command)[1] for command in pushed if job_id in command)
        assert [next(tasks), next(tasks)] == ["size", "compress"]
        assert any("vlmfarm.sweep" in command for command in pushed)


def test_an_api_with_a_frozen_store_answers_all_that_needs_no_store(farm):
    url = f"{farm.url}/jobs/{farm.wait(farm.submit())['id']}/artifacts/manifest.json"
    with frozen(farm.cluster.seaweedfs.process), ExitStack() as clients:
        for _ in range(45):
            clients.enter_context(open_request(url))
        for path in ("/healthz", "/readyz", "/jobs"):
            assert farm.http.get(path, timeout=30).status_code == 200
    assert farm.http.get(url).status_code == 200


def test_a_bundle_is_published_to_s3(farm, tmp_path):
    job = farm.wait(farm.submit())

    assert job["result"]["uri"] == f"{farm.settings['store_url']}/bundles/{job['id']}-1/"
    bundle = farm.download(job["id"], tmp_path)
    assert json.loads((bundle / "manifest.json").read_text()) == job["result"]["manifest"]
    for artifact in farm.get(f"/jobs/{job['id']}/artifacts")["items"]:
        assert farm.http.get(artifact["direct_url"]).content == (bundle / artifact["path"]).read_bytes()


def test_a_killed_worker_leaves_no_engine_and_another_resumes_its_job(farm):
    model, job_id, first = held_job(farm, progress=True)
    processes = farm.engine_processes()
    assert len(processes) == 2

    kill(farm.worker_of(first))

    wait_until(lambda: not set(processes) & set(farm.engine_processes()), "the engine and its child to end")
    model.release()
    assert farm.wait(job_id)["attempt"] == 2
    assert [run["resumed"] for run in model.runs()] == [False, True]
    assert causes_of_retries(farm, job_id) == ["worker_lost"]


def test_a_killed_engine_costs_one_attempt(farm):
    model, job_id, first = held_job(farm)
    psutil.Process(first["pid"]).kill()
    model.wait_for_run(2)
    model.release()

    assert farm.wait(job_id)["attempt"] == 2
    assert "killed by SIGKILL" in farm.events(job_id, "requeued")[0]["message"]


def test_jobs_go_on_while_the_api_is_killed(farm):
    model, running, _ = held_job(farm)
    just_accepted = farm.submit()
    kill(farm.api)
    model.release()
    farm.start_api()

    assert [farm.wait(job_id)["attempt"] for job_id in (running, just_accepted)] == [1, 1]


def test_a_worker_frozen_past_its_lease_can_publish_nothing(farm):
    model, job_id, first = held_job(farm)
    with frozen(farm.worker_of(first)):
        model.release()  # its engine finishes meanwhile, so it wakes with a bundle to publish
        result = farm.wait(job_id)["result"]

    wait_until(lambda: any(job_id in line and "no longer" in line for line in farm.log().splitlines()), "it to notice")
    assert result["uri"].endswith("-2/")
    assert farm.job(job_id)["result"] == result


def test_a_drained_worker_hands_back_its_job_without_using_an_attempt(farm):
    model, job_id, first = held_job(farm, faults=[None, "crash", "crash"])
    drained = farm.worker_of(first)
    drained.terminate()

    assert drained.wait(60) == 0
    assert len(farm.get("/workers")["items"]) == 1
    model.release()
    assert farm.wait(job_id)["attempt"] == 4  # the limit is 3


def test_jobs_survive_a_flush_of_redis(farm):
    held = [held_job(farm) for _ in farm.workers]
    with frozen_workers(farm):
        waiting, _ = job_with_its_message_waiting(farm)
        farm.cluster.valkey.flush()
    for model, _, _ in held:
        model.release()

    assert [farm.wait(job_id)["attempt"] for job_id in (waiting, held[0][1], held[1][1])] == [1, 1, 1]


def test_a_job_is_accepted_and_run_while_redis_is_down(farm):
    farm.cluster.valkey.stop()
    farm.wait(farm.submit())

    farm.cluster.valkey.start()
    with messages(farm) as client:
        wait_until(lambda: sum(each["cmd"] == "brpop" for each in client.client_list()) == 2, "workers to reconnect")


def test_a_job_that_finishes_while_postgresql_is_down_is_not_run_again(farm):
    model, job_id, _ = held_job(farm)
    farm.cluster.postgres.stop()
    model.release()

    assert [farm.http.get(path).status_code for path in ("/healthz", "/readyz", "/jobs")] == [200, 503, 503]
    wait_until(lambda: f"bundles/{job_id}-1/manifest.json" in farm.stored_files(), "the upload")
    time.sleep(LEASE)
    farm.cluster.postgres.start()
    assert farm.wait(job_id)["attempt"] == 1


def test_an_upload_cut_short_by_s3_ends_in_one_whole_bundle(farm, tmp_path):
    model, job_id, run = held_job(farm, size=64 * 2**20)
    worker = farm.worker_of(run)

    def caught_in_mid_upload():
        worker.send_signal(signal.SIGCONT)
        time.sleep(0.02)
        worker.send_signal(signal.SIGSTOP)
        return farm.unfinished_uploads()

    model.release()
    try:
        wait_until(caught_in_mid_upload, "the upload", interval=0)
        farm.cluster.seaweedfs.stop()
    finally:
        worker.send_signal(signal.SIGCONT)
    time.sleep(3)
    assert farm.job(job_id)["result"] is None
    assert farm.http.get(f"/jobs/{job_id}/artifacts").status_code == 409
    farm.cluster.seaweedfs.start()

    farm.wait(job_id)
    farm.download(job_id, tmp_path)


def test_duplicate_messages_run_nothing_twice(farm):
    model = farm.model(seconds=1)
    with messages(farm) as client:
        with frozen_workers(farm):
            job_id, message = job_with_its_message_waiting(farm, model)
            client.lpush("vlmfarm", *[message] * 5)
        wait_until(lambda: not client.llen("vlmfarm"), "the workers to take them")

    assert farm.wait(job_id)["attempt"] == 1
    assert len(model.runs()) == 1


def test_a_job_outlasts_the_visibility_timeout_and_its_first_lease(farm):
    model = farm.model(seconds=LEASE + 4)  # Celery looks for overdue messages every 10 s
    assert farm.wait(farm.submit(model))["attempt"] == 1
    assert len(model.runs()) == 1


def test_cancel_stops_the_engine_and_sweeps_its_progress(farm):
    _, job_id, _ = held_job(farm, progress=True)
    assert f"progress/{job_id}/layer-0" in farm.stored_files()

    assert farm.http.post(f"/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    wait_until(lambda: not farm.engine_processes(), "the engine to end")


def test_cancel_racing_completion_has_one_winner(farm):
    def race(delay):
        model, job_id, _ = held_job(farm)
        model.release()
        time.sleep(delay)
        answer = farm.http.post(f"/jobs/{job_id}/cancel")
        job = farm.wait(job_id, {200: "cancelled", 409: "succeeded"}[answer.status_code])
        assert (job["result"] is None) == (job["status"] == "cancelled")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(race, [0.005 * step**2 for step in range(12)]))


def test_the_logs_are_json_and_hold_no_secret(farm):
    job_id = farm.submit(farm.model(say="with test-secret-key at postgresql://me:database-password@host"))
    farm.wait(job_id)

    lines = [json.loads(line) for line in farm.log().splitlines()]
    assert any(line.get("job_id") == job_id and line["message"].startswith("succeeded") for line in lines)
    shown = farm.http.get(f"/jobs/{job_id}/logs").text
    assert shown == "with [hidden] at postgresql://me:[hidden]@host\n"
    for text in (farm.log(), json.dumps(farm.events(job_id))):
        assert "test-secret-key" not in text
        assert "database-password" not in text
