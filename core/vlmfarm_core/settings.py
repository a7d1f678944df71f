"""The operator's settings, read from VLMFARM_* variables."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

import platformdirs
from pydantic import AfterValidator, ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.registry_settings import Commas, RegistrySettings
from vlmfarm_core.spec import TEAM_FOLDER


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _location(text: str) -> str:
    return text if "://" in text else str(_absolute(Path(text)))


def _team_comes_last(root: str) -> str:
    if TEAM_FOLDER in root.rstrip("/").removesuffix(f"/{TEAM_FOLDER}"):
        raise ValueError(f"{TEAM_FOLDER} can only be the last folder of a root")
    return root


def _sqlite_url(settings: dict[str, Any], name: str) -> str:
    return f"sqlite:///{quote(str(settings['data_dir'] / name))}"


Location = Annotated[str, AfterValidator(_location)]


class Settings(RegistrySettings, BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VLMFARM_", env_ignore_empty=True, hide_input_in_errors=True)

    # Where things are
    data_dir: Annotated[Path, AfterValidator(_absolute)] = platformdirs.user_data_path("vlmfarm")
    database_url: str = Field(default_factory=lambda known: _sqlite_url(known, "vlmfarm.db"), repr=False)
    broker_url: str = Field(default_factory=lambda known: "sqla+" + _sqlite_url(known, "broker.db"), repr=False)
    store_url: Location = Field(default_factory=lambda known: str(known["data_dir"] / "store"))
    store_public_endpoint: str | None = None
    cache_limit: ByteSize = ByteSize(100 * 10**9)

    # What jobs may read
    source_roots: Annotated[list[Annotated[Location, AfterValidator(_team_comes_last)]], NoDecode, Commas] = []

    # The client
    url: str = "http://127.0.0.1:8000"
    token: str | None = Field(None, repr=False)

    # The API
    admin_token: str | None = Field(None, min_length=16, repr=False)
    max_queued_jobs: int = Field(10_000, ge=1)
    max_connections: int = Field(4096, ge=16)

    # The queue
    lease_seconds: float = Field(30, ge=1)
    max_attempts: int = Field(5, ge=1)
    retry_seconds: float = Field(5, ge=0)
    deadline_seconds: int = Field(7 * 24 * 3600, ge=1)
    visibility_timeout_seconds: int = Field(3600, ge=1)
    stall_seconds: float = Field(300, ge=1)

    # How long things are kept. None is for ever.
    upload_retention_days: float | None = Field(None, gt=0, le=36_500)
    job_retention_days: float | None = Field(None, gt=0, le=36_500)
    model_retention_days: float | None = Field(None, gt=0, le=36_500)

    # A worker
    worker_slots: int | None = Field(None, ge=1)
    worker_memory: ByteSize | None = None
    worker_disk: ByteSize | None = None
    engine_command: list[str] = [sys.executable, "-P", "-m", "vlmfarm_engine"]

    log_format: Literal["json", "text"] = "json"

    @property
    def cache_dir(self) -> Path:
        return self.data_dir / "cache"

    @property
    def scratch_dir(self) -> Path:
        return self.data_dir / "scratch"

    @property
    def uploads_dir(self) -> Path:
        """Holds an upload while it arrives."""
        return self.data_dir / "uploads"


def load_settings(**overrides: Any) -> Settings:
    """The environment's settings, under any override that is not None. A bad value is an error that names it."""
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except SettingsError as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"A VLMFARM_* variable is not JSON: {error}") from None
    except ValidationError as error:
        causes = [
            ": ".join([f"VLMFARM_{str(fault['loc'][0]).upper()}", *map(str, fault["loc"][1:]), fault["msg"]])
            for fault in error.errors()
            if fault["type"] != "default_factory_not_called"
        ]
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "; ".join(causes)) from None
