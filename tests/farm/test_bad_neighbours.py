"""No client and no source can stall an embedded farm."""

import io
import resource
import signal
import socket
import subprocess
import tarfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.farm import TINY_REPOSITORY, Farm, open_request
from tests.support.hub import running_hub
from tests.support.services import wait_until
from vlmfarm_storage.records.tokens import create_token

TOKEN = "an-admin-token-for-tests"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def farm(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("farm")
    farm = Farm(folder, admin_token=TOKEN, stall_seconds=3, environment=hub.environment(folder))
    farm.wrapper = ["prlimit", "--nofile=1024:1024"]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with farm:
        yield farm


def test_silent_connections_are_closed_and_stop_nothing(farm):
    model = farm.model(hold=True)
    running = farm.submit(model)
    model.wait_for_run()
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", farm.port), 60)) for _ in range(1100)]
        silent[-1].sendall(b"GET /healthz HTTP/1.1\r\nHost: ")
        model.release()
        assert [farm.wait(job_id)["attempt"] for job_id in (running, farm.submit())] == [1, 1]
        assert [connection.recv(1) for connection in silent] == [b""] * 1100
    assert "Too many open files" not in farm.log()


def test_one_callers_streams_leave_room_for_others_and_each_gets_every_event(farm):
    model = farm.model(hold=True)
    job_id = farm.submit(model)
    url, headers = f"{farm.url}/jobs/{job_id}/events", {"Accept": "text/event-stream", "Connection": "close"}
    other = {"Authorization": f"Bearer {create_token(farm.database, 'other', 'read')}"}
    with ExitStack() as stack:

        def open_stream(who):
            answer = stack.enter_context(stack.enter_context(open_request(url, **headers, **who)).makefile("rb"))
            return int(answer.readline().split()[1]), answer

        streams = [open_stream(ADMIN) for _ in range(170)] + [open_stream(other)]
        assert [status for status, _ in streams[:150] + streams[-2:]] == [200] * 150 + [429, 200]
        model.release()
        farm.wait(job_id)
        assert {answer.read().count(b"data: ") for status, answer in streams if status == 200} == {
            len(farm.events(job_id))
        }


def test_archives_are_read_one_at_a_time_and_no_longer_than_their_client_waits(farm):
    def readers():
        return [
            child
            for child in psutil.Process(farm.api.pid).children()
            if "check_upload" in str(child.as_dict(["cmdline"]))
        ]

    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("rows.jsonl"))
    with ExitStack() as clients:
        for _ in range(45):
            clients.enter_context(open_request(f"{farm.url}/datasets", packed.getvalue(), **ADMIN))
        [reader] = wait_until(readers, "a reader", interval=0)
        reader.suspend()  # as one that takes very long
        assert farm.http.get("/healthz", timeout=30).status_code == 200
        farm.wait(farm.submit())
        assert readers() == [reader]
    wait_until(lambda: not list(farm.data_dir.glob("uploads/*")), "the work to stop", timeout=20)
    assert not reader.is_running()


def test_a_source_that_never_answers_holds_up_no_other_job(farm, hub):
    silent = [farm.submit(f"silent/{number}", priority=9) for number in range(20)]

    farm.wait(farm.submit())

    assert {(job["status"], job["estimate"]) for job in map(farm.job, silent)} == {("queued", None)}
    for job_id in silent:
        farm.http.post(f"/jobs/{job_id}/cancel").raise_for_status()
    hub.silence_ends.set()
    wait_until(lambda: farm.log().count("no estimate") == 16, "the sizing to end")


@pytest.mark.parametrize("status", [503, 401])
def test_a_job_is_sized_again_after_an_error_from_the_hub(farm, hub, status):
    hub.publish(f"org/{status}", TINY_REPOSITORY)
    hub.refusals[f"org/{status}"] = status
    job_id = farm.submit(f"org/{status}")

    job = wait_until(lambda: (job := farm.job(job_id))["attempt"] and job, "the start")

    assert job["estimate"]["memory"] > 0
    farm.http.post(f"/jobs/{job_id}/cancel")


def test_a_stopped_engine_is_retried_and_a_quiet_one_is_not(farm):
    model = farm.model(hold=True)
    job_id = farm.submit(model)
    psutil.Process(model.wait_for_run()["pid"]).send_signal(signal.SIGSTOP)
    model.wait_for_run(2)
    with pytest.raises(TimeoutError):
        wait_until(lambda: model.runs()[2:], timeout=5)
    model.release()

    assert farm.wait(job_id)["attempt"] == 2
    assert "did nothing for 3 s" in farm.events(job_id, "requeued")[0]["message"]


def test_a_farm_whose_disk_is_full_can_still_delete(tmp_path):
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=48m tmpfs "$0" && exec "$@"']
    if subprocess.run([*small_disk, tmp_path, "true"]).returncode:
        pytest.skip("a small disk needs a mount namespace, which this system does not allow")
    farm = Farm(tmp_path)
    farm.wrapper = [*small_disk, farm.data_dir]
    with farm:
        job_id = farm.wait(farm.submit(farm.model(size=2**20)))["id"]
        with (
            pytest.raises(OSError, match="No space"),
            Path(f"/proc/{farm.api.pid}/root{farm.data_dir}/x").open("wb", 0) as file,
        ):
            while True:
                file.write(bytes(4096))

        assert farm.http.post("/datasets", content=b"x").status_code == 507
        assert farm.http.delete(f"/jobs/{job_id}").status_code == 204
