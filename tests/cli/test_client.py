import io
import os
import tarfile

import pytest

from tests.support.inputs import encoded, noise, write_files
from tests.support.services import free_port
from vlmfarm import Client, VlmfarmError
from vlmfarm.client import farm as farm_module
from vlmfarm.client.set_archive import open_as_archive


@pytest.mark.parametrize("spoilt", [None, b"", 502], ids=["hung up", "broken off", "bad gateway"])
def test_a_submission_whose_answer_is_lost_makes_one_job(farm, relay, client, spoilt):
    model = farm.model()
    relay.spoil_once(lambda request: request.command == "POST", lambda _: spoilt)

    job = client.submit(model.folder)

    assert [request.command for request in relay.requests] == ["POST", "POST"]
    assert [each.id for each in client.jobs(model=str(model))] == [job.id]


def test_a_retry_and_a_deletion_whose_answers_are_lost_succeed(farm, relay, client):
    job = client.wait(client.submit(farm.model(faults=["invalid_model"]).folder))

    relay.spoil_once(lambda request: request.path.endswith("/retry"), lambda _: None)
    assert client.retry(job).status == "queued"
    assert client.wait(job).attempt == 2
    relay.spoil_once(lambda request: request.command == "DELETE", lambda _: None)
    client.delete(job)

    assert [request.command for request in relay.requests[-2:]] == ["DELETE"] * 2
    with pytest.raises(VlmfarmError, match="no job"):
        client.delete(job)


def test_a_refusal_is_not_repeated(relay, client):
    with pytest.raises(VlmfarmError, match="VLMFARM_SOURCE_ROOTS") as refusal:
        client.submit("/elsewhere/model")

    assert (refusal.value.code, len(relay.requests)) == ("source_not_allowed", 1)


def test_following_gives_every_event_and_line_once_across_a_restart_of_the_connection(farm, relay, client):
    job = client.submit(farm.model(say="héllo", seconds=1).folder)
    relay.spoil_once(lambda request: "/events" in request.path, lambda _: None)

    followed = list(client.events(job, follow=True))

    assert [event.id for event in followed] == [event["id"] for event in farm.events(job.id)]
    assert followed[-1].kind == "succeeded"
    assert "".join(client.logs(job, follow=True)).count("héllo") == 1


def test_wait_times_out_and_leaves_the_job_running(farm, client):
    model = farm.model(hold=True)
    job = client.submit(model.folder)

    with pytest.raises(TimeoutError, match=job.id):
        client.wait(job, timeout=0.1)
    model.release()
    assert client.wait(job).result.manifest.quality.kl == 0.04


def test_listing_crosses_pages(farm, client, monkeypatch):
    monkeypatch.setattr(farm_module, "_PAGE_SIZE", 2)
    model = farm.model()
    newest_first = [client.submit(model.folder).id for _ in range(5)][::-1]

    assert [job.id for job in client.jobs(model=str(model))] == newest_first
    assert [job.id for job in client.jobs(model=str(model), limit=3)] == newest_first[:3]


def test_an_upload_is_repeated_whole(relay, client, tmp_path):
    write_files(tmp_path, {"a.png": encoded(noise(0))})
    relay.spoil_once(lambda request: request.path.startswith("/datasets"), lambda _: None)

    assert client.upload_dataset(tmp_path) == client.upload_dataset(tmp_path)
    assert len(relay.requests) == 3


def test_packing_follows_links_and_leaves_hidden_files_behind(tmp_path):
    write_files(tmp_path, {"set/é 1.png": "1", "set/.env": "secret", "set/.git/x": "x", "more/2.png": "2"})
    (tmp_path / "set/linked").symlink_to(tmp_path / "more")
    (tmp_path / "set/circle").symlink_to(tmp_path / "set")
    os.mkfifo(tmp_path / "set/pipe")

    with open_as_archive(tmp_path / "set") as (chunks, size):
        content = b"".join(chunks)

    assert len(content) == size
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        assert {entry.name: tar.extractfile(entry).read() for entry in tar} == {"é 1.png": b"1", "linked/2.png": b"2"}


def test_a_set_past_the_limit_is_refused_before_it_is_packed(relay, client, tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**40)

    with pytest.raises(VlmfarmError, match="limit of 2 GiB"):
        client.upload_dataset(tmp_path)
    assert relay.requests == []


@pytest.mark.parametrize("job_id", ["", "..", "a/../../workers", "x?limit=1", "x#y"])
def test_an_id_stays_an_id(client, job_id):
    with pytest.raises(VlmfarmError) as refusal:
        client.job(job_id)

    assert refusal.value.code == "not_found"


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://farm", "http://me:hunter2@farm", "http://farm:port", "http://"]
)
def test_a_malformed_address_is_named_but_not_repeated(url):
    with pytest.raises(VlmfarmError, match="VLMFARM_URL") as refusal:
        Client(url)

    assert "hunter2" not in str(refusal.value)


def test_a_token_pasted_with_a_newline_works_and_no_proxy_sees_loopback(farm, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")

    with Client(farm.url + "/", farm.settings["admin_token"] + "\r\n") as client:
        assert len(client.workers()) == 1


def test_another_kind_of_server_is_named(relay, client):
    relay.spoil = lambda request, body: b"x" * len(body)

    with pytest.raises(VlmfarmError, match="not that of this version of vlmfarm"):
        client.workers()
