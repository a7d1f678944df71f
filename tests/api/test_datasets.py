import os
import struct

import pytest

from tests.support.inputs import encoded, noise, refusal, select, tarred, write_files, zipped
from tests.support.ledger import Ledger
from vlmfarm_api import datasets
from vlmfarm_core.spec import MAX_ARCHIVE_BYTES
from vlmfarm_engine.samples.check_upload import check_upload
from vlmfarm_storage.records.tokens import create_token
from vlmfarm_storage.sources import archive

FILES = {"set/a.png": encoded(noise(1)), "set/metadata.csv": "file_name,question\na.png,Why?\n"}


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path) as ledger:
        yield ledger
    assert not list(tmp_path.glob("uploads/*"))


def test_an_upload_is_stored_once_and_the_engine_reads_it(ledger, tmp_path):
    os.utime(write_files(tmp_path / "uploads", {"abandoned": "x"}) / "abandoned", (0, 0))
    answers = [ledger.http.post("/datasets", content=pack(FILES)) for pack in (zipped, tarred)]
    assert [answer.status_code for answer in answers] == [201, 201]
    [upload] = {answer.json()["id"] for answer in answers}
    store = ledger.services.store
    assert [stored.key for stored in store.list("datasets")] == [f"datasets/{upload}"]
    [sample] = select(tmp_path, upload, uploads_url=store.uri("datasets"), source_roots=[]).calibration
    assert (sample.question, sample.pictures[0].open().tobytes()) == ("Why?", noise(1).tobytes())


def test_a_job_may_name_only_a_set_that_was_uploaded(ledger):
    def submit(upload):
        return ledger.http.post("/jobs", json={"model": "org/tiny", "quality": {"dataset": upload}})

    assert submit(ledger.http.post("/datasets", content=zipped(FILES)).json()["id"]).status_code == 202
    assert "No sample set was uploaded" in submit("ds_" + "0" * 32).json()["detail"]


def test_refusals_are_problems_and_store_nothing(ledger, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_ARCHIVE_BYTES", 20_000)
    said_to_be_huge = bytearray(zipped({"a": "x"}))
    struct.pack_into("<I", said_to_be_huge, said_to_be_huge.index(b"PK\x01\x02") + 24, MAX_ARCHIVE_BYTES + 1)
    refusals = [
        ({"content": b"no archive"}, 422, "not a zip or tar"),
        ({"content": zipped({"../a": "x"})}, 422, "leads outside"),
        ({"content": bytes(said_to_be_huge)}, 422, "larger than the limit"),
        ({"content": bytes(20_001)}, 413, "larger than the limit"),
        ({"content": iter([bytes(15_000)] * 2)}, 413, "larger than the limit"),
        ({"files": {"file": zipped(FILES)}}, 415, "--data-binary"),
    ]
    for request, status, words in refusals:
        answer = ledger.http.post("/datasets", **request)
        assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json")
        assert words in answer.json()["detail"]
    assert not list(ledger.services.store.list())


def test_a_bad_set_is_refused_at_once_by_its_senders_name(ledger):
    for files, words in [
        (FILES | {"set/a.png": "no picture"}, "my set.zip: set/metadata.csv, row 2: the picture 'a.png' is unreadable"),
        ({"notes.txt": "x"}, "The sample set my set.zip was not found, or holds no pictures"),
    ]:
        answer = ledger.http.post("/datasets", params={"name": "my set.zip"}, content=zipped(files))
        assert (answer.status_code, answer.json()["detail"][: len(words)]) == (422, words)
    assert not list(ledger.services.store.list())


def test_an_uploads_absolute_paths_read_nothing_on_the_farm(tmp_path):
    private = write_files(tmp_path / "roots", {"a.png": encoded(noise(1))}) / "a.png"
    with Ledger(tmp_path / "data", source_roots=[str(private.parent)]) as ledger:
        answer = ledger.http.post("/datasets", content=zipped({"rows.json": [{"image": str(private), "text": "?"}]}))
    assert "is missing" in answer.json()["detail"]


def test_the_twins_that_macos_adds_do_not_count_as_files(tmp_path, monkeypatch):
    def check(files):
        (tmp_path / "set.zip").write_bytes(zipped(files))
        return check_upload("set", tmp_path / "set.zip", tmp_path / str(len(files)))

    monkeypatch.setattr(archive, "MAX_ARCHIVE_FILES", 10)
    own = {f"set/{number}.png": encoded(noise(number)) for number in range(10)}
    twins = {f"__MACOSX/set/._{number}.png": "x" for number in range(10)}
    assert check(own | twins)["rows"] == 10
    assert "limit of 10 files" in check(own | FILES)["message"]


def test_an_upload_needs_a_token_where_the_api_has_them(tmp_path):
    with Ledger(tmp_path, admin_token="t" * 16) as ledger:
        assert ledger.http.post("/datasets", content=zipped(FILES)).status_code == 401


def test_an_upload_serves_only_the_tokens_that_have_sent_it(ledger):
    scopes = {"ann": "submit", "bob": "submit", "ops": "admin"}
    ann, bob, ops = ({"Authorization": f"Bearer {create_token(ledger.database, *token)}"} for token in scopes.items())

    def submit(who, section="quantization"):
        return ledger.http.post("/jobs", json={"model": "org/tiny", section: {"dataset": upload}}, headers=who)

    (file := ledger.settings.data_dir / "set.zip").write_bytes(zipped(FILES))
    upload = archive.upload_id(file)
    before_it_exists = submit(bob).json()
    ledger.http.post("/datasets", content=zipped(FILES), headers=ann)

    assert [submit(who).status_code for who in (ann, bob, ops)] == [202, 422, 202]
    assert submit(bob).json() == submit(bob, "quality").json() == before_it_exists
    ledger.http.post("/datasets", content=tarred(FILES), headers=bob)
    assert [submit(who).status_code for who in (ann, bob)] == [202, 202]


def test_no_path_leads_to_an_upload_even_under_the_source_roots(tmp_path):
    with Ledger(tmp_path / "data", source_roots=[str(tmp_path)]) as ledger:
        upload = ledger.http.post("/datasets", content=zipped(FILES)).json()["id"]
        write_files(tmp_path, {"data/cache/a.png": encoded(noise(1)), "own/a.png": encoded(noise(2))})
        roots = ledger.services.source_roots
        for path, status in ((f"data/store/datasets/{upload}", 422), ("data/cache", 422), ("own", 202)):
            body = {"model": "org/tiny", "quantization": {"dataset": str(tmp_path / path)}}
            assert ledger.http.post("/jobs", json=body).status_code == status
    assert refusal(select, tmp_path / "engine", tmp_path / "data", source_roots=roots).code == "source_not_allowed"


@pytest.mark.parametrize("stored", [zipped(FILES)[:-40], zipped(FILES | {"set/a.png": encoded(noise(2))})], ids=len)
def test_a_damaged_copy_is_not_used_and_sending_the_set_again_mends_it(ledger, tmp_path, stored):
    upload, store = ledger.http.post("/datasets", content=zipped(FILES)).json()["id"], ledger.services.store
    store.put_bytes(f"datasets/{upload}", stored)
    places = {"uploads_url": store.uri("datasets"), "source_roots": []}
    assert "is damaged. Upload it again" in refusal(select, tmp_path, upload, **places).message

    ledger.http.post("/datasets", content=zipped(FILES))

    [sample] = select(tmp_path, upload, **places).calibration
    assert sample.pictures[0].open().tobytes() == noise(1).tobytes()
