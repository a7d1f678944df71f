"""What a release stored must open, whole, in every later one. The folders here are never changed."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.api import api_client
from vlmfarm_core.manifest import Manifest
from vlmfarm_core.settings import Settings

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/manifest.json"))


def holds(new, old):
    """Later releases may add fields, and lose or change none."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old, strict=False))
    return new == old


def test_there_is_a_release():
    assert RELEASES


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_its_manifest_opens(release):
    stored = json.loads((release / "manifest.json").read_bytes())
    assert holds(Manifest.model_validate(stored).model_dump(mode="json"), stored)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_its_database_migrates_and_gives_the_same_answers(release, tmp_path):
    shutil.copyfile(release / "farm.sqlite", Settings(data_dir=tmp_path).database_url.removeprefix("sqlite:///"))
    client = api_client(tmp_path)
    for path, answer in json.loads((release / "answers.json").read_bytes()).items():
        assert holds(client.get(path).raise_for_status().json(), answer), path
    client.services.database.engine.dispose()
