import re
from pathlib import Path

import pytest

from vlmfarm_core.errors import VlmfarmError
from vlmfarm_core.settings import Settings, load_settings
from vlmfarm_storage.database import Database


def test_values_are_read_as_operators_type_them(monkeypatch):
    monkeypatch.setenv("VLMFARM_SOURCE_ROOTS", " /models/ , s3://bucket/in,~/mine,")
    monkeypatch.setenv("VLMFARM_CACHE_LIMIT", "20 GB")
    monkeypatch.setenv("VLMFARM_DATABASE_URL", "")

    settings = load_settings(data_dir=None)

    assert settings.source_roots == ["/models", "s3://bucket/in", str(Path.home() / "mine")]
    assert settings.cache_limit == 20e9
    assert settings.database_url.startswith("sqlite:///")


def test_the_embedded_database_is_in_the_data_folder_whatever_its_name(tmp_path):
    folder = tmp_path / "50%25 of é?#;"
    Database(load_settings(data_dir=folder).database_url).migrate()
    assert (folder / "vlmfarm.db").exists()


@pytest.mark.parametrize("name", ["VLMFARM_ADMIN_TOKEN", "VLMFARM_LEASE_SECONDS"])
def test_a_bad_value_is_named_and_not_shown(monkeypatch, name):
    monkeypatch.setenv(name, "hunter2")
    with pytest.raises(VlmfarmError, match=name) as raised:
        load_settings()
    assert "hunter2" not in str(raised.value)


def test_every_setting_is_in_the_manual():
    manual = "".join(
        (Path(__file__).parents[2] / "docs" / page).read_text() for page in ("settings.md", "registries.md")
    )
    assert {f"VLMFARM_{name.upper()}" for name in Settings.model_fields} <= set(re.findall(r"VLMFARM_\w+", manual))
