import pytest

from tests.support.quick_engine import write_bundle
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.objects.folder import FolderStore
from vlmfarm_workers import publishing


class Clock:
    seconds = 0

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


class FlakyStore(FolderStore):
    """For each try at the weights, `tries` says whether it is `refused` or `cut` after some bytes."""

    def put_file(self, key, source, proceed):
        if key.endswith(".bin") and (fate := next(self.tries, None)):
            for _ in range({"refused": 1, "cut": 5}[fate]):
                proceed()
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, "Away.")
        super().put_file(key, source, proceed)


@pytest.fixture
def upload(tmp_path, monkeypatch):
    def upload(tries):
        store.tries = iter(tries)
        publishing.upload_bundle(tmp_path / "bundle", store, "prefix", 10, lambda: None)
        return store.exists("prefix/manifest.json")

    monkeypatch.setattr(publishing, "time", Clock())
    write_bundle(tmp_path / "bundle", "model", 100)
    store = FlakyStore(tmp_path / "store")
    return upload


def test_each_outage_gets_its_patience(upload):
    assert upload((["cut"] + ["refused"] * 9) * 3)


@pytest.mark.parametrize("tries", [["refused"] * 12, ["cut"] * 100])
def test_a_store_that_never_takes_a_file_is_given_up(upload, tries):
    with pytest.raises(VlmfarmError, match="Away"):
        upload(tries)
