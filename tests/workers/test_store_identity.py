"""A process whose store is not the farm's must not start."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import delete

from tests.support.farm import Farm
from tests.support.inputs import refusal
from tests.support.ledger import Ledger
from vlmfarm_core.settings import Settings
from vlmfarm_services.services import Services
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import StoreRow


@pytest.fixture
def database_url(postgres):
    database = Database(url := postgres.new_database())
    database.migrate()
    database.engine.dispose()
    return url


def start(folder, is_whole_farm=False, **settings):
    services = Services(Settings(data_dir=folder, **settings), is_whole_farm)
    try:
        services.prepare()
    finally:
        services.database.engine.dispose()


def test_a_worker_without_the_stores_address_exits_and_the_farm_can_get_a_new_store(tmp_path, cluster):
    with Farm(tmp_path, cluster, workers=0) as farm:
        for command in (["worker"], ["api", "--port", "0"]):
            assert farm.spawn(*command, store_url="").wait(60) != 0
        assert farm.log().count("is not this farm's store") == 2
        assert farm.get("/workers")["items"] == []

        assert farm.spawn("migrate", "--new-store", store_url=tmp_path / "new").wait(60) == 0
        start(tmp_path, database_url=farm.settings["database_url"], store_url=str(tmp_path / "new"))


def test_a_default_folder_cannot_become_a_clusters_store(tmp_path, database_url):
    assert "VLMFARM_STORE_URL is not set" in refusal(start, tmp_path / "a", database_url=database_url).message
    start(tmp_path / "a", is_whole_farm=True, database_url=database_url)
    start(tmp_path / "a", database_url=database_url)


def test_of_stores_that_are_offered_at_once_one_wins(tmp_path, database_url):
    with ThreadPoolExecutor(6) as pool:
        stores = [str(tmp_path / name) for name in "aaabbb"]
        tasks = [pool.submit(start, tmp_path, database_url=database_url, store_url=store) for store in stores]
    assert [task.exception() is None for task in tasks] in ([True] * 3 + [False] * 3, [False] * 3 + [True] * 3)


def test_a_store_is_known_by_its_content_and_not_by_its_address(tmp_path):
    start(tmp_path / "a")
    shutil.move(tmp_path / "a", tmp_path / "b")
    start(tmp_path / "b")
    shutil.rmtree(tmp_path / "b/store")
    assert "--new-store" in refusal(start, tmp_path / "b").message


def test_a_database_that_has_recorded_no_store_takes_the_one_with_its_bundles(tmp_path, database_url):
    with Ledger(tmp_path / "a", database_url=database_url, store_url=str(tmp_path / "store")) as ledger:
        ledger.succeed()
        with ledger.database.write() as session:
            session.execute(delete(StoreRow))

    for settings in ({}, {"store_url": str(tmp_path / "other")}):
        assert "lacks the bundle" in refusal(start, tmp_path / "b", database_url=database_url, **settings).message
    start(tmp_path / "b", database_url=database_url, store_url=str(tmp_path / "store"))
