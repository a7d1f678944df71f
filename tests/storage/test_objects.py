from types import SimpleNamespace

import pytest

from tests.support.services import free_port
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.objects import open_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(request.getfixturevalue("s3_url") if request.param == "s3" else str(tmp_path / "my store%20"))


def test_what_is_put_comes_back(store, tmp_path):
    (tmp_path / "source").write_bytes(b"0123456789")
    store.put_file("a/é b.bin", tmp_path / "source")
    store.get_file("a/é b.bin", tmp_path / "new" / "copy")

    assert (tmp_path / "new" / "copy").read_bytes() == b"0123456789"
    assert b"".join(store.stream("a/é b.bin", 2, 5)) == b"234"
    assert b"".join(store.stream("a/é b.bin", 7)) == b"789"
    assert open_store(store.uri("a")).read("é b.bin") == b"0123456789"


def test_a_missing_key_is_not_an_outage(store, tmp_path):
    assert not store.exists("nothing")
    assert list(store.list("nothing")) == []
    with pytest.raises(FileNotFoundError):
        store.read("nothing")
    with pytest.raises(FileNotFoundError):
        store.get_file("nothing", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_a_prefix_is_a_whole_folder(store):
    store.put_bytes("attempt-1/x", b"1")
    store.put_bytes("attempt-10/x", b"10")
    assert [(found.key, found.size) for found in store.list("attempt-1")] == [("attempt-1/x", 1)]

    store.delete_prefix("attempt-1")
    assert [found.key for found in store.list()] == ["attempt-10/x"]


def test_deleting_a_prefix_aborts_its_unfinished_uploads(s3_url, seaweedfs):
    prefix = s3_url.split("/", 3)[3]
    for folder in ("lost", "live"):
        seaweedfs.client.create_multipart_upload(Bucket=seaweedfs.bucket, Key=f"{prefix}/{folder}/weights.bin")

    open_store(s3_url).delete_prefix("lost")

    uploads = seaweedfs.client.list_multipart_uploads(Bucket=seaweedfs.bucket, Prefix=prefix)["Uploads"]
    assert [upload["Key"] for upload in uploads] == [f"{prefix}/live/weights.bin"]


def test_one_object_can_be_deleted_twice(store):
    for key in ("a", "ab"):
        store.put_bytes(key, b"")
    for _ in range(2):
        store.delete("a")
    assert [found.key for found in store.list()] == ["ab"]


def test_amazon_gets_checksums_and_regional_links_and_other_servers_neither(s3_url, monkeypatch):
    """Signing a link sends nothing."""
    assert open_store(s3_url).client.meta.config.request_checksum_calculation == "when_required"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-south-2")
    store = open_store("s3://models/farm")
    assert store.client.meta.config.request_checksum_calculation == "when_supported"
    assert store.download_link("a").startswith("https://models.s3.eu-south-2.amazonaws.com/farm/a?")


def test_files_are_deleted_without_the_right_to_list_unfinished_uploads(s3_url):
    def deny(**_):
        return SimpleNamespace(status_code=403), {"Error": {"Code": "AccessDenied"}}

    store = open_store(s3_url)
    store.client.meta.events.register("before-call.s3.ListMultipartUploads", deny)
    store.put_bytes("lost/x", b"")
    store.delete_prefix("lost")
    assert list(store.list()) == []


def test_a_server_that_is_down_is_named(s3_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(VlmfarmError, match=s3_url) as raised:
        open_store(s3_url).check()
    assert raised.value.code == ErrorCode.STORAGE_UNAVAILABLE


def test_a_key_cannot_leave_a_folder_store(tmp_path):
    with pytest.raises(VlmfarmError, match="leads out"):
        open_store(str(tmp_path / "store")).put_bytes("../outside", b"")
