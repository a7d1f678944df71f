import os

import pytest

from tests.support.inputs import encoded, noise, select, tarred, write_files, zipped
from tests.support.ledger import Ledger
from vlmfarm_api import datasets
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
    assert [stored.key for stored in store.list()] == [f"datasets/{upload}"]
    [sample] = select(tmp_path, upload, uploads_url=store.uri("datasets"), source_roots=[]).calibration
    assert (sample.question, sample.pictures[0].open().tobytes()) == ("Why?", noise(1).tobytes())


def test_a_job_may_name_only_a_set_that_was_uploaded(ledger):
    def submit(upload):
        return ledger.http.post("/jobs", json={"model": "org/tiny", "quality": {"dataset": upload}})

    assert submit(ledger.http.post("/datasets", content=zipped(FILES)).json()["id"]).status_code == 202
    assert "No sample set was uploaded" in submit("ds_" + "0" * 32).json()["detail"]


def test_refusals_are_problems_and_store_nothing(ledger, monkeypatch):
    for module in (archive, datasets):
        monkeypatch.setattr(module, "MAX_ARCHIVE_BYTES", 20_000)
    refusals = [
        ({"content": b"no archive"}, 422, "not a zip or tar"),
        ({"content": zipped({"../a": "x"})}, 422, "leads outside"),
        ({"content": zipped({"a": bytes(20_001)})}, 422, "larger than the limit"),
        ({"content": bytes(20_001)}, 413, "larger than the limit"),
        ({"content": iter([bytes(15_000)] * 2)}, 413, "larger than the limit"),
        ({"files": {"file": zipped(FILES)}}, 415, "--data-binary"),
    ]
    for request, status, words in refusals:
        answer = ledger.http.post("/datasets", **request)
        assert (answer.status_code, answer.headers["content-type"]) == (status, "application/problem+json")
        assert words in answer.json()["detail"]
    assert not list(ledger.services.store.list())


def test_an_upload_needs_a_token_where_the_api_has_them(tmp_path):
    with Ledger(tmp_path, admin_token="t" * 16) as ledger:
        assert ledger.http.post("/datasets", content=zipped(FILES)).status_code == 401
