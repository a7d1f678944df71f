"""`vlmfarm serve` on SQLite and a folder, with the quick engine."""

import json
import os
import subprocess
from urllib.parse import quote

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.farm import Farm, kill
from tests.support.inputs import flip_bit
from tests.support.services import wait_until
from vlmfarm_core.jobs import ENDED

LARGE = {"config": {"text_config": {}}, "weights_size": 2 * 10**8}  # estimated at over 3 GB


@pytest.fixture(scope="module")
def running_farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("a farm's é"), max_attempts=3, worker_memory="3GB") as farm:
        yield farm


@pytest.fixture
def farm(running_farm):
    yield running_farm
    running_farm.assert_tidy()


def metric(farm, name, **labels):
    families = text_string_to_metric_families(farm.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))


def test_a_job_is_recorded_from_start_to_end(farm, tmp_path):
    runs_before = metric(farm, "vlmfarm_stage_seconds_count", stage="compress")
    model = farm.model(say="Zoë\0 says <b>")
    job = farm.wait(farm.submit(model, name="mine", metadata={"team": ["search\0"]}))

    assert (job["name"], job["metadata"], job["progress"]) == ("mine", {"team": ["search\0"]}, 1)
    assert [(event["kind"], event["stage"]) for event in farm.events(job["id"])] == [
        *(("queued", None), ("started", None), ("progress", "fetch"), ("progress", "compress")),
        *(("notice", "compress"), ("progress", "publish"), ("succeeded", "publish")),
    ]
    log = farm.http.get(f"/jobs/{job['id']}/logs")
    assert log.text == "Zoë says <b>\n"
    assert farm.http.get(log.url, params={"after": log.headers["Log-Cursor"]}).text == ""
    assert "publish" in json.loads((farm.download(job["id"], tmp_path) / "manifest.json").read_text())["timings"]
    assert metric(farm, "vlmfarm_stage_seconds_count", stage="compress") == runs_before + 1
    assert model.runs()[0]["request"]["spec"] == {"model": str(model)}


def test_downloads_honour_ranges(farm):
    url = f"/jobs/{farm.wait(farm.submit())['id']}/artifacts/openvino_language_model.bin"
    whole = farm.http.get(url).content
    for wanted, part in (("10-19", whole[10:20]), ("990-", whole[990:]), ("-5", whole[-5:]), ("0-5000", whole)):
        answer = farm.http.get(url, headers={"Range": f"bytes={wanted}"})
        assert (answer.status_code, answer.content) == (206, part)
    assert farm.http.get(url, headers={"Range": "bytes=1000-"}).status_code == 416
    assert farm.http.get(url.replace("openvino_language_model.bin", "..%2F..%2F..%2Fvlmfarm.db")).status_code == 404


def test_events_stream_live_and_resume(farm):
    model = farm.model(hold=True)
    url, headers = f"/jobs/{farm.submit(model)}/events", {"Accept": "text/event-stream"}
    events = []
    with farm.http.stream("GET", url, headers=headers) as stream:
        for line in filter(lambda line: line.startswith("data: "), stream.iter_lines()):
            events.append(json.loads(line.removeprefix("data: ")))
            if events[-1]["stage"] == "compress":
                model.release()

    assert events == farm.get(url)["items"]
    assert events[-1]["kind"] == "succeeded"
    assert farm.http.get(url, headers=headers | {"Last-Event-ID": str(events[-2]["id"])}).text.count("data: ") == 1


def test_higher_priorities_run_first_and_equal_ones_in_order(farm):
    blocker = farm.model(hold=True)
    farm.submit(blocker)
    blocker.wait_for_run()
    job_ids = [farm.submit(priority=priority) for priority in (0, -1, 5, 0)]
    blocker.release()

    started = {job_id: farm.wait(job_id)["started_at"] for job_id in job_ids}
    assert sorted(started, key=started.get) == [job_ids[index] for index in (2, 0, 3, 1)]


@pytest.mark.parametrize(
    ("faults", "code", "attempts", "words"),
    [
        (["invalid_model"], "invalid_model", 1, "As scripted."),
        (["cut_file"], "invalid_bundle", 1, "openvino_language_model.bin has 1 bytes"),
        (["storage_unavailable"] * 3, "storage_unavailable", 3, "last of 3 attempts"),
        (["crash"] * 3, "engine_crashed", 3, "RuntimeError: a bug"),
        (["out_of_memory"], "out_of_memory", 1, "No live worker has more room"),
    ],
)
def test_what_is_retried_and_how_often(farm, faults, code, attempts, words):
    failures_before = metric(farm, "vlmfarm_job_failures_total", code=code)
    job = farm.wait(farm.submit(farm.model(faults=faults)), "failed")

    assert (job["error"]["code"], job["attempt"], job["result"]) == (code, attempts, None)
    assert words in job["error"]["message"]
    assert metric(farm, "vlmfarm_job_failures_total", code=code) == failures_before + 1

    assert farm.http.post(f"/jobs/{job['id']}/retry").status_code == 202
    assert farm.wait(job["id"])["error"] is None


def test_a_running_job_ends_at_its_deadline(farm):
    job = farm.wait(farm.submit(farm.model(hold=True), deadline_seconds=2), "failed")
    assert job["error"]["code"] == "deadline_exceeded"


def test_a_job_that_fits_no_worker_says_so_and_holds_up_no_other(farm):
    model = farm.model(**LARGE)
    estimate = farm.http.post("/jobs/estimate", json={"model": str(model)}).json()
    job_id = farm.submit(model, priority=9)
    farm.wait(farm.submit())

    job = farm.job(job_id)
    assert (job["status"], job["estimate"]["memory"], estimate["fits"]) == ("queued", estimate["memory"], False)
    assert "fits no live worker" in job["waiting"]
    assert "3.0 GB of memory" in job["waiting"]
    assert metric(farm, "vlmfarm_queue_depth") == 1
    assert metric(farm, "vlmfarm_queue_age_seconds") > 0
    farm.http.post(f"/jobs/{job_id}/cancel").raise_for_status()


def test_a_repeat_shares_the_result_which_goes_with_the_last_job(farm, tmp_path):
    model = farm.model()
    first, second = (farm.wait(farm.submit(model, name=name)) for name in ("first", "second"))
    assert second["result"] == first["result"] | {"shared": True}

    assert farm.http.delete(f"/jobs/{first['id']}").status_code == 204
    farm.download(second["id"], tmp_path)
    farm.http.delete(f"/jobs/{second['id']}").raise_for_status()
    assert not any(first["id"] in key for key in farm.stored_files())
    assert farm.http.get(f"/jobs/{second['id']}").status_code == 404


def test_a_result_that_has_lost_a_file_is_not_shared(farm):
    model = farm.model()
    first = farm.wait(farm.submit(model))
    (farm.data_dir / f"store/bundles/{first['id']}-1/openvino_language_model.bin").unlink()

    assert not farm.wait(farm.submit(model))["result"]["shared"]
    farm.http.delete(f"/jobs/{first['id']}").raise_for_status()


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("paged/é #1.xml", "whole again"),
        ("manifest.json", "whole again"),
        ("openvino_language_model.bin", "stay damaged"),
    ],
)
def test_a_result_with_a_flipped_bit_is_not_shared_or_served_and_is_mended_if_it_can_be(farm, tmp_path, name, outcome):
    model = farm.model()  # Its weights differ on each run.
    first = farm.wait(farm.submit(model))["id"]
    flip_bit(farm.data_dir / "store/bundles" / f"{first}-1" / name)
    assert "is damaged" in farm.http.get(f"/jobs/{first}/artifacts/{quote(name)}").json()["detail"]

    second = farm.wait(farm.submit(model))

    assert not second["result"]["shared"]
    assert outcome in farm.events(second["id"], "notice")[0]["message"]
    for job in (second["id"], first) if outcome == "whole again" else (second["id"],):
        farm.download(job, tmp_path / job)


def test_the_farm_is_killed_and_restarted(tmp_path):
    with Farm(tmp_path, lease_seconds=3600, admin_token="a-secret-of-the-farm") as farm:
        model = farm.model(hold=True, child=True, progress=True)
        running = farm.submit(model)
        assert "VLMFARM_ADMIN_TOKEN" not in model.wait_for_run()["variables"]
        queued = farm.submit()

        kill(farm.api)
        wait_until(lambda: not farm.engine_processes(), "the engine to end")
        model.release()
        farm.start_api()

        assert [farm.wait(job_id)["attempt"] for job_id in (running, queued)] == [2, 1]
        assert model.runs()[1]["resumed"]
        assert len(farm.events(running, *ENDED)) == 1
        farm.assert_tidy()
        farm.api.terminate()
        assert farm.api.wait(60) == 0


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_jobs_run_at_once_and_one_out_of_memory_is_retried_alone(tmp_path):
    # No back-off, during which a later job may go first.
    with Farm(tmp_path, worker_slots=2, worker_memory="8GB", retry_seconds=0) as farm:
        hungry, neighbour = farm.model(hold=True, faults=["out_of_memory"]), farm.model(hold=True)
        hungry_id, neighbour_id = farm.submit(hungry), farm.submit(neighbour)
        cpus = [set(model.wait_for_run()["cpus"]) for model in (hungry, neighbour)]
        assert cpus[0].isdisjoint(cpus[1]) or farm.get("/workers")["items"][0]["cores"] == 1

        hungry.release()
        wait_until(lambda: farm.events(hungry_id, "requeued"), "the failure")
        later_id = farm.submit(deadline_seconds=3)
        assert farm.wait(later_id, "failed")["attempt"] == 0  # it may not take the room that the other waits for
        neighbour.release()

        farm.wait(hungry_id)
        assert farm.events(hungry_id, "started")[1]["id"] > farm.events(neighbour_id, "succeeded")[0]["id"]


def test_a_full_disk_is_named_and_cleared_and_the_job_retried(tmp_path):
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=32m tmpfs "$0" && exec "$@"']
    if subprocess.run([*small_disk, tmp_path, "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace, which this system does not allow")
    farm = Farm(tmp_path)
    scratch = farm.data_dir / "scratch"
    scratch.mkdir(exist_ok=True)
    farm.wrapper = [*small_disk, scratch]
    with farm:
        job = farm.wait(farm.submit(farm.model(faults=["fill_disk"])))
        assert job["attempt"] == 2
        assert farm.events(job["id"], "requeued")[0]["message"].startswith("disk_full: The disk that holds")
