from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from random import Random

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, Table, insert, select

from tests.support.services import wait_until
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.settings import Settings
from vlmfarm_core.spec import JobSpec
from vlmfarm_migrations import schema
from vlmfarm_storage.database import Database
from vlmfarm_storage.messages import Task, TaskMessage
from vlmfarm_storage.objects import open_store
from vlmfarm_storage.records import attempts, jobs, sweeps, views, waiting, workers
from vlmfarm_storage.records.leases import LeaseLostError
from vlmfarm_storage.tables import AttemptRow, Base, DeliveryRow, JobRow, UploadRow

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
    with database.write() as session:
        return attempts.claim(session, SETTINGS, job_id, worker, memory)


def test_the_migrations_match_the_tables(empty_database):
    with pytest.raises(VlmfarmError, match="vlmfarm migrate"):
        empty_database.check()
    empty_database.migrate()
    empty_database.migrate()

    empty_database.check()
    with empty_database.read() as session:
        differences = compare_metadata(MigrationContext.configure(session.connection()), Base.metadata)
    # SQLite does not report that a column of an index descends.
    assert [it[1].name for it in differences] == ["ix_jobs_turn"] * (2 if empty_database.file else 0)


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


def test_clients_at_once_cannot_pass_the_limit_of_queued_jobs(database):
    def accepted(_):
        try:
            return bool(jobs.submit(database, Settings(max_queued_jobs=20), JobSpec(model="org/model")))
        except VlmfarmError as error:
            assert error.code == "queue_full"
            return False

    with ThreadPoolExecutor(40) as pool:
        assert sum(pool.map(accepted, range(40))) == 20


def test_the_order_of_jobs_does_not_depend_on_an_apis_clock(database, job_id, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: 0)
    later = [jobs.submit(database, SETTINGS, JobSpec(model="org/model")).id for _ in range(20)]
    assert sorted([job_id, *later]) == [job_id, *later]


def test_a_long_model_name_is_taken_or_refused_in_words(database):
    random = Random(1)
    name = "/" + "".join(chr(random.randrange(0x4E00, 0x9FFF)) for _ in range(1000))
    assert jobs.submit(database, SETTINGS, JobSpec(model=name[:683])).model == name[:683]
    with pytest.raises(VlmfarmError, match="3,001 bytes long in UTF-8, and the limit is 2,048"):
        jobs.submit(database, SETTINGS, JobSpec(model=name))


def queue(database, team, **fields):
    job = jobs.submit(database.of_team(team), SETTINGS, JobSpec(model="org/model", **fields))
    waiting.set_size(database, job.id, None)
    return job.id


def start_next(database):
    return waiting.claim_next(database, SETTINGS, "worker", 1, 1, reserve=lambda job: True)


def test_workers_that_come_at_once_get_one_job_each(database):
    queued = [queue(database, "") for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert sorted(lease.job_id for lease in pool.map(start_next, [database] * 8)) == queued


def test_a_teams_one_job_starts_next_behind_anothers_many_of_higher_priority(database):
    for _ in range(30):
        queue(database, "busy", priority=100)
    assert start_next(database).team == "busy"
    low, high = (queue(database, "calm", priority=priority) for priority in (-100, -99))

    order = [start_next(database) for _ in range(4)]

    assert [lease.team for lease in order] == ["calm", "busy", "calm", "busy"]
    assert [lease.job_id for lease in order[::2]] == [high, low]


def test_teams_take_turns_on_a_single_slot(database):
    for team in ("a", "a", "a", "b", "b", ""):
        queue(database, team)
    order = []
    for _ in range(6):
        order.append((lease := start_next(database)).team)
        jobs.cancel(database, lease.job_id)
    assert order == ["", "a", "b", "a", "b", "a"]


def test_a_job_that_cannot_be_sized_holds_up_a_later_one_only_briefly(database):
    jobs.submit(database, SETTINGS, JobSpec(model="org/silent"))
    later = queue(database, "")
    assert waiting.next_that_fits(database, 1, 1) is None
    assert wait_until(lambda: waiting.next_that_fits(database, 1, 1), timeout=20).id == later


def test_messages_go_out_only_for_what_has_committed(database):
    sent = []
    database._send = sent.append
    job = jobs.submit(database, SETTINGS, JobSpec(model="org/model"))
    with pytest.raises(ZeroDivisionError), database.write() as session:
        sweeps.schedule(session, job.id, "bundles/none")
        _ = 1 / 0
    assert sent == [TaskMessage(Task.SIZE, job.id)]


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
        old_jobs = Table("jobs", MetaData(), autoload_with=session.connection())
        same = {
            "model": "m",
            "priority": 0,
            "status": "failed",
            "progress": 0,
            "message": "",
            "attempt": 0,
            "failures": 0,
        }
        same |= dict.fromkeys(("created_at", "due_at", "deadline_at"), datetime.now(UTC))
        for number, (sender, spec) in enumerate(specs):
            session.execute(insert(old_jobs).values(id=str(number), spec=spec, submitted_by=sender, **same))
        session.add(DeliveryRow(id="msg_1", job_id="0", target="hook", event="job.failed", body="{}"))

    empty_database.migrate()

    with empty_database.read() as session:
        owners = session.execute(select(UploadRow.upload, UploadRow.owner)).all()
    assert set(owners) == {(one, "ann"), (two, "ann"), (two, "bob")}
    assert [delivery.id for delivery in views.get_job(empty_database, "0").deliveries] == ["msg_1"]
