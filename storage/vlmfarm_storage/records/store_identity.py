"""Ties a database to its store, so that no process can publish where the others do not read."""

import uuid
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.manifest import MANIFEST_NAME
from vlmfarm_storage.database import Database
from vlmfarm_storage.layout import STORE_ID
from vlmfarm_storage.objects import ObjectStore
from vlmfarm_storage.tables import ResultRow, StoreRow

_RESULTS_LOOKED_FOR = 20
_REMEDY = "Set VLMFARM_STORE_URL to the farm's store. If that is lost for good, run `vlmfarm migrate --new-store`."


def check_store(database: Database, store: ObjectStore) -> bool:
    """Whether the farm has recorded its store. Raises `conflict` if that is another than `store`."""
    with database.read() as session:
        recorded = session.get(StoreRow, 1)
    if recorded and _read_id(store) != recorded.id:
        raise _not_the_farms(store, f"it lacks the farm's {STORE_ID}, which was written to {recorded.uri}")
    return recorded is not None


def join_store(database: Database, store: ObjectStore, is_chosen: bool) -> None:
    """The first process records the store. One that has merely its default folder (not `is_chosen`) needs proof."""
    if check_store(database, store):
        return
    store.check()
    if not database.file:  # Processes on SQLite share a machine.
        _require_results(database, store, is_chosen)
    with suppress(IntegrityError):  # Another process was first.
        record_store(database, store, replace=False)
    check_store(database, store)


def record_store(database: Database, store: ObjectStore, replace: bool) -> None:
    with database.write() as session:
        row = StoreRow(number=1, id="", uri=store.uri())
        if replace:
            row = session.merge(row)
        session.add(row)
        session.flush()  # From here on, others wait.
        if (found := _read_id(store)) is None:
            store.put_bytes(STORE_ID, (found := uuid.uuid4().hex).encode())
        row.id = found


def _require_results(database: Database, store: ObjectStore, is_chosen: bool) -> None:
    """A database of 0.1.0 has recorded no store, and its newest bundles tell which it is."""
    newest = select(ResultRow.prefix, ResultRow.uri).order_by(ResultRow.created_at.desc()).limit(_RESULTS_LOOKED_FOR)
    with database.read() as session:
        results = session.execute(newest).all()
    missing = [uri for prefix, uri in results if not store.exists(f"{prefix}/{MANIFEST_NAME}")]
    if missing and (len(missing) == len(results) or not is_chosen):
        raise _not_the_farms(store, f"it lacks the bundle {missing[0]}")
    if not (results or is_chosen):
        message = "VLMFARM_STORE_URL is not set. Give every process of a cluster the same bucket or shared folder."
        raise VlmfarmError(ErrorCode.CONFLICT, message)


def _read_id(store: ObjectStore) -> str | None:
    store.check()  # It gives up sooner than a read.
    try:
        return store.read(STORE_ID).decode(errors="replace").strip()
    except FileNotFoundError:
        return None


def _not_the_farms(store: ObjectStore, evidence: str) -> VlmfarmError:
    return VlmfarmError(ErrorCode.CONFLICT, f"{store.uri()} is not this farm's store: {evidence}. {_REMEDY}")
