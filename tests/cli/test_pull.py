import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.farm import Cluster, Farm
from tests.support.relay import Relay
from vlmfarm import Client, VlmfarmError
from vlmfarm.client import download
from vlmfarm.client.download import Download
from vlmfarm_core.jobs import Artifact

WEIGHTS = "openvino_language_model.bin"
PART = 100_000


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(download, "PART_SIZE", PART)


@pytest.fixture(scope="module")
def job(farm):
    return farm.wait(farm.submit(farm.model(size=10 * PART + 1)))["id"]


@pytest.fixture(scope="module")
def bundle(farm, job, tmp_path_factory):
    return contents(farm.download(job, tmp_path_factory.mktemp("bundle")))


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_of(request):
    return int(request.headers["Range"].removeprefix("bytes=").split("-")[0]) if request.path.endswith(WEIGHTS) else -1


def starts(relay):
    return sorted(start for start in map(start_of, relay.requests) if start >= 0)


def flipped(body):
    return bytes([body[0] ^ 1]) + body[1:]


def interrupt(client, relay, job, folder):
    relay.spoil = lambda request, body: 403 if start_of(request) == 7 * PART else body
    with pytest.raises(VlmfarmError, match="403"):
        client.pull(job, folder)
    relay.spoil = lambda request, body: body
    relay.requests.clear()


def test_the_files_land_directly_in_the_folder_and_are_not_fetched_twice(client, relay, job, bundle, tmp_path):
    heard = []
    manifest = client.pull(job, tmp_path, on_bytes=lambda done, total: heard.append((done, total)))

    assert contents(tmp_path) == bundle
    assert not (tmp_path / download.PULL_STAGING).exists()
    assert manifest.size == 10 * PART + 7
    assert heard == sorted(heard)
    assert heard[-1] == (sum(map(len, bundle.values())),) * 2
    client.pull(job, tmp_path)
    assert starts(relay) == list(range(0, 11 * PART, PART))


def test_an_interrupted_pull_shows_no_file_and_goes_on_where_it_stopped(client, relay, job, bundle, tmp_path):
    interrupt(client, relay, job, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [download.PULL_STAGING]

    client.pull(job, tmp_path)

    assert contents(tmp_path) == bundle
    assert starts(relay) == list(range(7 * PART, 11 * PART, PART))


@pytest.mark.parametrize("damage", [flipped, lambda body: body * 2], ids=["flipped", "too long"])
def test_a_damaged_partial_file_is_fetched_afresh(client, relay, job, bundle, tmp_path, damage):
    interrupt(client, relay, job, tmp_path)
    for path in (tmp_path / download.PULL_STAGING).iterdir():
        path.write_bytes(damage(path.read_bytes()))

    client.pull(job, tmp_path)

    assert contents(tmp_path) == bundle


@pytest.mark.parametrize("spoil", [flipped, lambda body: body[:10], lambda _: None, lambda _: 503])
def test_a_part_spoilt_once_on_the_way_is_fetched_again(client, relay, job, bundle, tmp_path, spoil):
    relay.spoil_once(lambda request: start_of(request) == 3 * PART, spoil)

    client.pull(job, tmp_path)

    assert contents(tmp_path) == bundle


def test_a_damaged_stored_file_is_named_and_nothing_lands(client, relay, job, tmp_path):
    relay.spoil = lambda request, body: flipped(body) if start_of(request) == PART else body

    with pytest.raises(VlmfarmError, match=f"checksum of {WEIGHTS}"):
        client.pull(job, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [download.PULL_STAGING]


def test_pulling_again_repairs_the_bundle(client, job, bundle, tmp_path):
    client.pull(job, tmp_path)
    (tmp_path / WEIGHTS).write_bytes(flipped(bundle[WEIGHTS]))
    client.pull(job, tmp_path)
    assert contents(tmp_path) == bundle

    (tmp_path / "manifest.json").unlink()
    (tmp_path / WEIGHTS).write_bytes(bundle[WEIGHTS][: PART + 5])
    client.pull(job, tmp_path)
    assert contents(tmp_path) == bundle


def test_the_users_own_files_are_overwritten_only_by_force(client, job, bundle, tmp_path):
    own = {WEIGHTS: b"my own export", "notes.txt": b"mine"}
    for name, content in own.items():
        (tmp_path / name).write_bytes(content)

    with pytest.raises(VlmfarmError, match=f"different {WEIGHTS}"):
        client.pull(job, tmp_path)
    assert contents(tmp_path) == own
    client.pull(job, tmp_path, force=True)
    assert contents(tmp_path) == own | bundle


@pytest.mark.parametrize("path", ["../x", "{outside}/x", "paged/../../x", "link/x", "..", "."])
def test_no_file_lands_outside_the_folder(tmp_path, path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path)
    digest = hashlib.sha256(b"x").hexdigest()
    file = Artifact(path=path.format(outside=tmp_path), size=1, sha256=digest, url="/", direct_url=None)

    with pytest.raises(VlmfarmError, match="outside"):
        Download([file], tmp_path / "out", lambda *_: b"x", 1).run(lambda *_: None, force=True)


def test_s3_is_read_directly_without_the_token_or_else_through_the_api(tmp_path, postgres, valkey, seaweedfs):
    token = "an-admin-token-for-tests"
    with Relay(seaweedfs.environment["AWS_ENDPOINT_URL"]) as s3:
        cluster = Cluster(postgres, valkey, seaweedfs)
        with Farm(tmp_path / "farm", cluster, admin_token=token, store_public_endpoint=s3.url) as farm:
            job = farm.wait(farm.submit(farm.model(size=3 * PART)))["id"]
            expected = contents(farm.download(job, tmp_path / "expected"))
            with Relay(farm.url) as api, Client(api.url, token) as client:
                client.pull(job, tmp_path / "direct")
                assert (len(s3.requests), starts(api)) == (5, [])
                assert not any("Authorization" in request.headers for request in s3.requests)

                s3.spoil = lambda request, body: None
                client.pull(job, tmp_path / "relayed")
                assert starts(api) == [0, PART, 2 * PART]
    assert contents(tmp_path / "direct") == contents(tmp_path / "relayed") == expected


def test_pulls_into_one_folder_at_once_all_leave_it_whole(client, job, bundle, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.pull(job, tmp_path / "out"), range(4)))
    assert contents(tmp_path / "out") == bundle
