"""Deleting uploads and jobs, by hand and by age."""

import hashlib
from datetime import timedelta

import pytest
from sqlalchemy import delete, select

from tests.support.inputs import encoded, noise, zipped
from tests.support.ledger import Ledger
from vlmfarm_core.settings import Settings
from vlmfarm_engine.system.cache import Cache
from vlmfarm_services.reconciler import Reconciler
from vlmfarm_services.services import Services
from vlmfarm_storage.records import attempts, uploads
from vlmfarm_storage.tables import JobRow, UploadRow
from vlmfarm_workers.cache_cleaner import CacheCleaner

SET = zipped({"a.png": encoded(noise(1))})


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path, upload_retention_days=10, job_retention_days=10, model_retention_days=100) as ledger:
        yield ledger


def send_part(ledger, content, who=None):
    digest = hashlib.sha256(content).hexdigest()
    ledger.http.put(f"/checkpoints/parts/{digest}", content=content, headers=who).raise_for_status()
    return {"path": content.decode(), "size": len(content), "parts": [digest]}


def send_checkpoint(ledger, *contents, who=None):
    files = [send_part(ledger, content, who) for content in contents]
    return ledger.http.post("/checkpoints", json={"files": files}, headers=who).json()["id"]


def listed(ledger, path, who=None):
    return [item["id"] for item in ledger.http.get(path, headers=who).json()["items"]]


def stored(ledger):
    ledger.services.sweep()
    return len(list(ledger.services.store.list("datasets")))


def pass_days(ledger, days):
    with ledger.database.write() as session:
        for upload in session.scalars(select(UploadRow)):
            upload.used_at -= timedelta(days)
        for job in session.scalars(select(JobRow).where(JobRow.finished_at.is_not(None))):
            job.finished_at -= timedelta(days)
    Reconciler(ledger.services).apply_retention()
    ledger.services.sweep()


def test_a_set_goes_with_its_last_owner_and_not_while_a_job_needs_it(ledger):
    http, red, blue = ledger.http, ledger.token("ann", team="red"), ledger.token("bob", team="blue")
    [upload] = {http.post("/datasets?name=mine", content=SET, headers=who).json()["id"] for who in (red, blue)}
    [shown] = http.get("/datasets", headers=red).json()["items"]
    assert [shown[key] for key in ("id", "name", "size", "rows", "owners")] == [
        upload,
        "mine",
        len(SET),
        1,
        ["team:red"],
    ]
    lease = ledger.start(red, quality={"dataset": upload})

    assert [http.delete(f"/datasets/{upload}", headers=who).status_code for who in (red, blue, blue)] == [409, 204, 404]
    assert stored(ledger) == 1
    ledger.publish(lease)
    assert http.delete(f"/datasets/{upload}", headers=red).status_code == 204
    assert (stored(ledger), listed(ledger, "/datasets", red)) == (0, [])


def test_a_checkpoint_leaves_the_parts_that_another_has(ledger):
    first, second = send_checkpoint(ledger, b"one", b"both"), send_checkpoint(ledger, b"two", b"both")
    page = ledger.http.get("/checkpoints", params={"limit": 1}).json()
    assert [page["items"][0]["id"], *listed(ledger, f"/checkpoints?after={page['next']}")] == sorted([first, second])

    ledger.http.delete(f"/checkpoints/{first}").raise_for_status()
    assert (listed(ledger, "/checkpoints"), stored(ledger)) == ([second], 3)
    ledger.http.delete(f"/checkpoints/{second}").raise_for_status()
    assert stored(ledger) == 0


def test_an_upload_sent_again_before_its_sweep_stays(ledger):
    upload = send_checkpoint(ledger, b"one")
    uploads.delete(ledger.database, upload, None)
    send_checkpoint(ledger, b"one")
    assert stored(ledger) == 2


def test_each_thing_is_kept_for_its_own_time(ledger):
    unused, needed = send_checkpoint(ledger, b"unused"), send_checkpoint(ledger, b"needed")
    send_part(ledger, b"broken off")
    failed, held, published = ledger.fail(), ledger.succeed(hold=True), ledger.succeed()
    running = ledger.start(model=needed).job_id

    pass_days(ledger, 2)
    assert (listed(ledger, "/checkpoints"), stored(ledger)) == (sorted([unused, needed]), 4)
    assert listed(ledger, "/jobs") == [running, published, held, failed]
    pass_days(ledger, 9)
    assert (listed(ledger, "/checkpoints"), stored(ledger), listed(ledger, "/jobs")) == (
        [needed],
        2,
        [running, published],
    )
    pass_days(ledger, 90)
    assert (listed(ledger, "/jobs"), list(ledger.services.store.list("bundles"))) == ([running], [])


def test_by_default_nothing_is_deleted_for_its_age(tmp_path):
    with Ledger(tmp_path) as ledger:
        upload, job = send_checkpoint(ledger, b"one"), ledger.fail()
        pass_days(ledger, 10_000)
        assert (listed(ledger, "/checkpoints"), stored(ledger), listed(ledger, "/jobs")) == ([upload], 2, [job])


def test_uploads_that_an_earlier_version_left_unrecorded_can_be_used_and_deleted(ledger, tmp_path):
    ids = [ledger.http.post("/datasets", content=SET).json()["id"], send_checkpoint(ledger, b"one")]
    with ledger.database.write() as session:
        session.execute(delete(UploadRow))

    Services(Settings(data_dir=tmp_path)).prepare()

    ledger.fail(model=ids[1], quality={"dataset": ids[0]})
    for path, upload in zip(("datasets", "checkpoints"), ids, strict=True):
        ledger.http.delete(f"/{path}/{upload}").raise_for_status()
    assert stored(ledger) == 0


def test_deleted_data_leaves_a_workers_cache(ledger):
    upload, cleaner = send_checkpoint(ledger, b"one"), CacheCleaner(ledger.services)
    private, public = ledger.succeed(model=upload), ledger.start()
    attempts.hand_back(ledger.database, public)
    ledger.http.post(f"/jobs/{public.job_id}/cancel")

    def cache_of(job_id):
        return Cache(ledger.settings.cache_dir, 10**9, job_id)

    def cached():
        cleaner.clean()
        return {path.name for path in ledger.settings.cache_dir.glob("slots/*/*/files/*")}

    for job_id, names in {private: ["weights", "both"], public.job_id: ["both"], None: ["local"]}.items():
        with cache_of(job_id) as cache:
            for name in names:
                cache.entry("kind", name, lambda folder, name=name: (folder / name).touch())

    with cache_of(private) as still_running:
        still_running.find("kind", "weights")
        ledger.http.delete(f"/checkpoints/{upload}").raise_for_status()
        assert cached() == {"weights", "both", "local"}
    assert cached() == {"both", "local"}
    ledger.http.delete(f"/jobs/{public.job_id}").raise_for_status()
    assert cached() == {"local"}
