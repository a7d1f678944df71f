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
    if recorded and not _has_id(store, recorded.id):
        raise _not_the_farms(store, f"it lacks {STORE_ID}/{recorded.id}, which was written to {recorded.uri}")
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
    """The id is a file's name, and is written first: no slow or losing process can then overwrite the winner's."""
    store.put_bytes(f"{STORE_ID}/{(store_id := uuid.uuid4().hex)}", store_id.encode())
    row = StoreRow(number=1, id=store_id, uri=store.uri())
    with database.write() as session:
        session.add(session.merge(row) if replace else row)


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


def _has_id(store: ObjectStore, store_id: str) -> bool:
    store.check()  # It gives up sooner, and tells a missing bucket from a missing file.
    return store.exists(f"{STORE_ID}/{store_id}")


def _not_the_farms(store: ObjectStore, evidence: str) -> VlmfarmError:
    return VlmfarmError(ErrorCode.CONFLICT, f"{store.uri()} is not this farm's store: {evidence}. {_REMEDY}")
