"""Fixtures for every test: real servers, started when a test first asks for one."""

import os

import pytest

from tests.support.programs import program_or_skip
from tests.support.services import Postgres, SeaweedFS, Valkey
from vlmfarm_core.telemetry import opt_out_of_telemetry

opt_out_of_telemetry()
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in [name for name in os.environ if name.startswith("VLMFARM_")]:
    del os.environ[name]  # a developer's own farm is out of the tests' reach


@pytest.fixture(scope="session")
def postgres():
    with Postgres(program_or_skip("postgresql", "initdb")) as server:
        yield server


@pytest.fixture(scope="session")
def valkey():
    with Valkey(program_or_skip("valkey-server", "valkey-server", "redis-server")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs():
    with SeaweedFS(program_or_skip("seaweedfs", "weed")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(postgres, valkey, seaweedfs):
    """For `tests.support.farm.Farm`."""
    from tests.support.farm import Cluster  # most tests need no SQLAlchemy

    return Cluster(postgres, valkey, seaweedfs)


@pytest.fixture
def s3_url(seaweedfs, monkeypatch):
    """An empty s3:// prefix, with the AWS variables set for this process and its children."""
    for name, value in seaweedfs.environment.items():
        monkeypatch.setenv(name, value)
    return seaweedfs.new_prefix()
