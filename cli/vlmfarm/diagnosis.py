"""The checks behind `vlmfarm doctor`."""

import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from vlmfarm.client import Client
from vlmfarm.extras import missing_modules
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.redaction import redact
from vlmfarm_core.settings import Settings

State = Literal["ok", "note", "fault"]
Outcome = tuple[State, str]

_LITTLE_DISK = 10 * 10**9
_AWS = "AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


@dataclass(frozen=True)
class Finding:
    subject: str
    state: State
    detail: str
    fix: str | None = None


def diagnose(settings: Settings) -> list[Finding]:
    checks: list[tuple[str, Callable[[Settings], Outcome], str]] = [
        ("data folder", _data_folder, "Point VLMFARM_DATA_DIR at a folder that this user can write."),
        ("engine", _engine, 'In a clone of vlmfarm, run: pip install ".[worker]"'),
        ("farm", _farm, "Check VLMFARM_URL and VLMFARM_TOKEN, and that the API and a `vlmfarm worker` run."),
    ]
    if not missing_modules("api"):
        checks += [
            ("database", _database, "Check VLMFARM_DATABASE_URL and that the server runs; then `vlmfarm migrate`."),
            ("broker", _broker, "Check VLMFARM_BROKER_URL, and that Redis or Valkey runs."),
            ("store", _store, f"Check VLMFARM_STORE_URL. A bucket must exist, and be writable with {_AWS}."),
        ]
        fix = f"Mount it, or take it out of VLMFARM_SOURCE_ROOTS. A bucket must be readable with {_AWS}."
        checks += [("source root", partial(_source_root, root), fix) for root in settings.source_roots]
    first, *rest = (partial(_run, *check, settings) for check in checks)
    # Side by side, so that the time-outs of several dead servers do not add up.
    with ThreadPoolExecutor() as pool:
        return [first(), *pool.map(lambda run: run(), rest)]


def _run(subject: str, check: Callable[[Settings], Outcome], fix: str, settings: Settings) -> Finding:
    try:
        state, detail = check(settings)
    except Exception as error:  # whatever a driver raises is a finding, and the other checks still count
        state, detail = "fault", str(error)
    return Finding(subject, state, redact(detail), fix if state == "fault" else None)


def _data_folder(settings: Settings) -> Outcome:
    settings.data_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=settings.data_dir, buffering=0) as probe:
        probe.write(b"probe")
    free = shutil.disk_usage(settings.data_dir).free
    detail = f"{settings.data_dir}, with {decimal(free)} free"
    return ("note", f"{detail}: room for small models only") if free < _LITTLE_DISK else ("ok", detail)


def _engine(_: Settings) -> Outcome:
    if missing_modules("engine"):
        return "note", "Not installed. Only workers, `compress` and `ask` need it."
    pins = dict(re.findall(r"^([\w-]+)==([\w.]+)", "\n".join(metadata.requires("vlmfarm") or []), re.MULTILINE))
    found = [(name, wanted, metadata.version(name).partition("+")[0]) for name, wanted in pins.items()]
    if wrong := [f"{name} is {version}, not {wanted}" for name, wanted, version in found if version != wanted]:
        return "fault", "; ".join(wrong)
    return "ok", ", ".join(f"{name} {version}" for name, _, version in found)


def _farm(settings: Settings) -> Outcome:
    try:
        with Client(settings.url, settings.token, patience=0) as client:
            workers = client.workers()
    except VlmfarmError as error:
        # A server's own node has no reason to set the client's variables.
        if not {"url", "token"} & settings.model_fields_set and error.code in (
            ErrorCode.FARM_UNREACHABLE,
            ErrorCode.UNAUTHORIZED,
        ):
            return "note", error.message
        raise
    return "ok" if workers else "fault", f"{client.url} answers. Live workers: {len(workers)}."


def _database(settings: Settings) -> Outcome:
    from vlmfarm_storage.database import Database

    database = Database(settings.database_url)
    if database.file and not database.file.exists():
        return "ok", f"{database.file} will be made at the first start"
    try:
        database.check()
    finally:
        database.engine.dispose()
    return "ok", f"{database.file or settings.database_url} has this version's tables"


def _broker(settings: Settings) -> Outcome:
    from vlmfarm_services.broker import Broker

    Broker(settings).check()
    return "ok", f"{settings.broker_url} answers"


def _store(settings: Settings) -> Outcome:
    from vlmfarm_storage.objects import open_store

    store = open_store(settings.store_url)
    store.check()
    _require_farms_store(settings)
    prefix = f"doctor-{uuid.uuid4().hex}"
    store.put_bytes(f"{prefix}/probe", b"probe")
    try:
        store.read(f"{prefix}/probe")
    finally:
        store.delete_prefix(prefix)
    if settings.database_url.startswith("postgres") and not settings.store_url.startswith("s3://"):
        return "note", f"{settings.store_url} is a folder: every node that shares the database must mount it"
    return "ok", f"{settings.store_url} can be written, read and cleaned"


def _require_farms_store(settings: Settings) -> None:
    from vlmfarm_storage.database import Database
    from vlmfarm_storage.objects import open_store
    from vlmfarm_storage.records.store_identity import check_store

    try:
        _database(settings)
    except VlmfarmError:
        return  # The database's own finding says why.
    database = Database(settings.database_url)
    if database.file is None or database.file.exists():
        try:
            check_store(database, open_store(settings.store_url))
        finally:
            database.engine.dispose()


def _source_root(root: str, _: Settings) -> Outcome:
    from vlmfarm_storage.objects import open_store

    if "://" in root:
        open_store(root).check()
    elif not (Path(root).is_dir() and os.access(root, os.R_OK | os.X_OK)):
        return "fault", f"{root} is not a folder that this user can read"
    return "ok", f"{root} can be read"
