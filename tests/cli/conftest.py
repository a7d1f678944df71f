import json
import signal
import sys
from typing import NamedTuple

import pytest

from tests.support.farm import Farm
from tests.support.relay import Relay
from tests.support.services import free_port
from vlmfarm import Client
from vlmfarm.main import main

TOKEN = "an-admin-token-for-tests"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs `vlmfarm ARGUMENTS` in this process, in an empty folder, with no farm unless the test has `connected`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLMFARM_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("VLMFARM_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vlmfarm", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Outcome(ending.value.code, *capsys.readouterr())

    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, on_sigterm)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with Farm(tmp_path_factory.mktemp("farm"), admin_token=TOKEN) as farm:
        yield farm


@pytest.fixture
def connected(run, farm, monkeypatch):
    monkeypatch.setenv("VLMFARM_URL", farm.url)
    monkeypatch.setenv("VLMFARM_TOKEN", TOKEN)
    return run


@pytest.fixture
def relay(farm):
    with Relay(farm.url) as relay:
        yield relay


@pytest.fixture
def client(relay):
    with Client(relay.url, TOKEN) as client:
        yield client
