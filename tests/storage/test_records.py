from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.settings import Settings
from vlmfarm_core.spec import JobSpec
from vlmfarm_migrations import schema
from vlmfarm_storage.database import Database
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.records import attempts, jobs, sweeps, views, waiting, workers
from vlmfarm_storage.records.attempts import LeaseLostError
from vlmfarm_storage.tables import AttemptRow, Base, DeliveryRow, JobRow, UploadOwnerRow

SETTINGS = Settings(retry_seconds=0)
OUTAGE = VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, "Away.")


@pytest.fixture(params=["sqlite", "postgresql"])
def empty_database(request, tmp_path):
    on_server = request.param == "postgresql"
    database = Database(request.getfixturevalue("postgres").new_database() if on_server else f"sqlite:///{tmp_path}/db")
    yield database
    database.engine.dispose()


@pytest.fixture
def database(empty_database):
    empty_database.migrate()
    return empty_database


@pytest.fixture
def job_id(database):
    job = jobs.submit(database, SETTINGS, JobSpec(model="org/model"))
    waiting.set_size(database, job.id, None)
    return job.id


def claim(database, job_id, worker="worker", memory=0):
    return attempts.claim(database, SETTINGS, job_id, worker, memory)


def test_the_migrations_match_the_tables(empty_database):
    with pytest.raises(VlmfarmError, match="vlmfarm migrate"):
        empty_database.check()
    empty_database.migrate()
    empty_database.migrate()

    empty_database.check()
    with empty_database.read() as session:
        assert compare_metadata(MigrationContext.configure(session.connection()), Base.metadata) == []


def test_one_of_many_claims_wins(database, job_id):
    with ThreadPoolExecutor(8) as pool:
        leases = list(pool.map(lambda worker: claim(database, job_id, worker), "abcdefgh"))
    assert [lease.attempt for lease in leases if lease] == [1]


def test_an_earlier_attempt_can_change_nothing(database, job_id):
    stale = claim(database, job_id)
    attempts.expire_leases(database, SETTINGS)
    attempts.heartbeat(database, Settings.model_construct(lease_seconds=-1), stale)
    attempts.expire_leases(database, SETTINGS)
    claim(database, job_id)
    before = views.get_job(database, job_id)

    for write in (
        lambda: attempts.heartbeat(database, SETTINGS, stale, log="late"),
        lambda: attempts.fail(database, SETTINGS, stale, OUTAGE, 0),
        lambda: attempts.hand_back(database, stale),
        lambda: attempts.share(database, stale, "any"),
    ):
        with pytest.raises(LeaseLostError):
            write()
    assert views.get_job(database, job_id) == before
    with database.read() as session:
        assert session.scalars(select(AttemptRow.outcome).order_by(AttemptRow.number)).all() == ["worker_lost", None]


def test_the_back_off_doubles_and_holds_the_job(database, job_id):
    for seconds in (100, 200):
        attempts.fail(database, Settings(retry_seconds=100), claim(database, job_id), OUTAGE, 0)
        assert claim(database, job_id) is None
        with database.write() as session:
            job = session.get(JobRow, job_id)
            assert seconds <= (job.due_at - job.created_at).total_seconds() < seconds + 60
            job.due_at = job.created_at


def test_after_running_out_of_memory_only_a_larger_worker_takes_the_job(database, job_id):
    facts = {"host": "h", "cpu": "c", "instruction_sets": [], "cores": 2, "disk": 100, "slots": 1}
    workers.report(database, "large", 60, memory=64, **facts)

    attempts.fail(database, SETTINGS, claim(database, job_id), VlmfarmError(ErrorCode.OUT_OF_MEMORY, "Killed."), 20)

    assert waiting.next_that_fits(database, 16, 100) is None
    assert waiting.next_that_fits(database, 64, 100).id == job_id


def test_a_late_sweep_spares_the_progress_of_a_job_that_runs_again(database, job_id, tmp_path):
    store = open_store(str(tmp_path / "store"))
    stale = claim(database, job_id)
    jobs.cancel(database, job_id)
    jobs.retry(database, SETTINGS, job_id)
    for key in (f"progress/{job_id}/layer", f"bundles/{job_id}-1/part"):
        store.put_bytes(key, b"")

    attempts.disown(database, stale)
    sweeps.sweep(database, store, 60)

    assert [found.key for found in store.list()] == [f"progress/{job_id}/layer"]


def test_a_damaged_database_file_is_named(tmp_path):
    (tmp_path / "db").write_text("not SQLite" * 100)
    with pytest.raises(VlmfarmError, match="not a database"):
        Database(f"sqlite:///{tmp_path}/db").migrate()


def test_the_second_schema_gives_uploads_to_the_tokens_that_used_them_and_keeps_deliveries(empty_database):
    one, two = (f"ds_{digit * 32}" for digit in "12")
    specs = [
        ("ann", {"quantization": {"dataset": one}, "quality": {"dataset": two}}),
        ("ann", {"quantization": {"dataset": one}}),
        ("bob", {"quality": {"dataset": two}, "metadata": {"dataset": one}}),
        ("eve", {"quantization": {"dataset": f"/sets/{one}"}, "quality": {"dataset": None}}),
        (None, {"quantization": {"dataset": one}}),
    ]
    with empty_database.write() as session:
        command.upgrade(schema._configure(session.connection()), "0001")
    for sender, spec in specs:
        job = jobs.submit(empty_database, SETTINGS, JobSpec(model="org/model", **spec), sender)
    with empty_database.write() as session:
        session.add(DeliveryRow(id="msg_1", job_id=job.id, target="hook", event="job.failed", body="{}"))

    empty_database.migrate()

    with empty_database.read() as session:
        owners = session.execute(select(UploadOwnerRow.upload, UploadOwnerRow.owner)).all()
    assert set(owners) == {(one, "ann"), (two, "ann"), (two, "bob")}
    assert [delivery.id for delivery in views.get_job(empty_database, job.id).deliveries] == ["msg_1"]
