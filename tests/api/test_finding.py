"""Searching and paging jobs, and why a job is still queued."""

import pytest

from tests.support.ledger import Ledger
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_storage.records import attempts, workers


@pytest.fixture(params=["sqlite", "postgresql"])
def ledger(request, tmp_path):
    server = {"database_url": request.getfixturevalue("postgres").new_database()} if request.param != "sqlite" else {}
    with Ledger(tmp_path, retry_seconds=100, **server) as ledger:
        room = {"cores": 1, "memory": 1, "disk": 1, "slots": 1}
        workers.report(ledger.database, "worker", 600, host="", cpu="", instruction_sets=[], **room)
        yield ledger


def submit(ledger, who=None, **fields):
    return ledger.http.post("/jobs", json={"model": "org/tiny"} | fields, headers=who).json()["id"]


def page(ledger, **query):
    answer = ledger.http.get("/jobs", params=query).json()
    return [job["name"] for job in answer["items"]], answer["previous"], answer["next"]


def test_a_search_takes_its_text_as_it_is(ledger):
    ids = [submit(ledger, name=name) for name in ("100% sure", "a_b", "axb")]

    for search, names in {
        "%": ["100% sure"],
        "A_B ": ["a_b"],
        ids[2]: ["axb"],
        "G/TI": ["axb", "a_b", "100% sure"],
    }.items():
        assert page(ledger, search=search)[0] == names


def test_paging_back_gives_the_same_pages(ledger):
    for name in "abcde":
        submit(ledger, name=name)

    first = page(ledger, limit=2)
    second = page(ledger, limit=2, after=first[2])
    last = page(ledger, limit=2, after=second[2])

    assert (first[:2], second[0], last[0], last[2]) == ((["e", "d"], None), ["c", "b"], ["a"], None)
    assert page(ledger, limit=2, before=last[1]) == second
    assert page(ledger, limit=2, before=second[1]) == first


def test_a_queued_job_says_who_is_ahead_or_what_it_retries(ledger):
    submit(ledger, ledger.token("ann", team="red"), priority=100)
    ledger.http.headers.update(ledger.token("ops", "admin"))
    crashed, crash = ledger.start(priority=-1), VlmfarmError(ErrorCode.ENGINE_CRASHED, "It was killed.")
    attempts.fail(ledger.database, ledger.settings, crashed, crash, 0)
    _, late, urgent = submit(ledger), submit(ledger), submit(ledger, priority=1)

    reasons = {job["id"]: job["why_queued"] for job in ledger.http.get("/jobs").json()["items"]}

    assert reasons[late] == ledger.job(late)["why_queued"] == "2 jobs are ahead of it."
    assert reasons[urgent].startswith("It is next")
    assert reasons[crashed.job_id].startswith("Next try in ")
    assert reasons[crashed.job_id].endswith(" s. It is retrying after engine_crashed: It was killed.")
