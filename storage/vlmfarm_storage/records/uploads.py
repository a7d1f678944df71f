"""Who has sent which set, checkpoint or part. Its id follows from its content, so the id alone grants nothing.

Wherever `owner` is None, the rows of every owner count.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import groupby
from typing import Any

from sqlalchemy import ColumnElement, Text, cast, select, true
from sqlalchemy.orm import Session

from vlmfarm_core.checkpoints import CheckpointListing
from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import ENDED, Page, StoredUpload
from vlmfarm_core.spec import MODEL_FIELDS
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.layout import UPLOADS
from vlmfarm_storage.records import counters, sweeps, teams
from vlmfarm_storage.sources.access import CHECKPOINT_ID, UPLOAD_ID
from vlmfarm_storage.sources.archive import not_uploaded
from vlmfarm_storage.sources.uploaded import listing_key, no_such_checkpoint, part_key
from vlmfarm_storage.tables import JobRow, UploadRow


def key_of(upload: str) -> str:
    """Where the store has it."""
    if UPLOAD_ID.fullmatch(upload):
        return f"{UPLOADS}/{upload}"
    return f"{UPLOADS}/{listing_key(upload) if CHECKPOINT_ID.fullmatch(upload) else part_key(upload)}"


def named_in(spec: Mapping[str, Any]) -> list[str]:
    sets = (spec.get(section, {}).get("dataset") or "" for section in ("quantization", "quality"))
    models = (spec.get(field) or "" for field in MODEL_FIELDS)
    return [*filter(UPLOAD_ID.fullmatch, sets), *filter(CHECKPOINT_ID.fullmatch, models)]


@contextmanager
def storing(database: Database, upload: str, owner: str, size: int, **facts: Any) -> Iterator[str]:
    """Gives the key to write. The row comes first, so that the bytes count towards the quota and are never orphans."""
    with database.write() as session:
        team = teams.lock_team(session, database.team)
        if not sweeps.hold_off(session, key_of(upload)):
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, "The store is busy. Send the upload again.")
        if row := session.get(UploadRow, (upload, owner)):
            row.used_at = now()
        else:
            if "parts" not in facts:
                teams.require_room_in_store(session, team, size)
            session.add(UploadRow(upload=upload, owner=owner, team=team.name, size=size, arriving=True, **facts))
    yield key_of(upload)
    with database.write() as session:
        if (row := session.get(UploadRow, (upload, owner))) is None:
            sweeps.schedule(session, upload, key_of(upload))
        else:
            row.size, row.arriving = size, False
    if row is None:
        raise VlmfarmError(ErrorCode.CONFLICT, "The upload was deleted while it was being stored.")


def storing_checkpoint(
    database: Database, listing: CheckpointListing, owner: str, name: str | None
) -> AbstractContextManager[str]:
    """Like `storing`, for the list that joins parts which `owner` has sent."""
    with database.write() as session:
        teams.lock_team(session, database.team)
        parts = _stored(session, UploadRow.upload.in_(listing.parts), owner)
        sizes = {part.upload: part.size for part in parts}
        for file in listing.files:
            if not sizes.keys() >= {*file.parts} or sum(sizes[part] or 0 for part in file.parts) != file.size:
                message = f"The parts that this token has sent do not make {file.path}."
                raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
        for part in parts:
            part.used_at = now()
    return storing(database, listing.id, owner, listing.size, name=name, parts=listing.parts)


def is_owner(database: Database, upload: str, owner: str) -> bool:
    with database.read() as session:
        return bool(_stored(session, UploadRow.upload == upload, owner))


def use(session: Session, spec: Mapping[str, Any], owner: str | None) -> None:
    """Another owner's upload gets the same answer as one that does not exist."""
    for upload in named_in(spec):
        if not (rows := _stored(session, UploadRow.upload == upload, owner)):
            raise not_uploaded(upload) if UPLOAD_ID.fullmatch(upload) else no_such_checkpoint(upload)
        for row in rows:
            row.used_at = now()


def list_uploads(database: Database, id_prefix: str, owner: str | None, after: str, limit: int) -> Page[StoredUpload]:
    """In the order of their ids."""
    later = UploadRow.upload.startswith(id_prefix, autoescape=True) & (UploadRow.upload > after)
    with database.read() as session:
        query = select(UploadRow.upload).where(later, ~UploadRow.arriving, _of(owner)).distinct()
        ids = session.scalars(query.order_by(UploadRow.upload).limit(limit + 1)).all()
        rows = _stored(session, UploadRow.upload.in_(ids[:limit]), owner)
    items = [_shown(list(same)) for _, same in groupby(rows, lambda row: row.upload)]
    return Page[StoredUpload](items=items, next=ids[limit - 1] if len(ids) > limit else None)


def delete(database: Database, upload: str, owner: str | None) -> None:
    """The bytes go with their last owner."""
    database.use_reserve()
    with database.write() as session:
        found = select(UploadRow.team).where(UploadRow.upload == upload, _of(owner)).distinct()
        for team in sorted(session.scalars(found)):
            teams.lock_team(session, team)
        if not (rows := _stored(session, UploadRow.upload == upload, owner)):
            raise VlmfarmError(ErrorCode.NOT_FOUND, f"There is no upload {upload!r}.")
        for row in rows:
            if job_id := job_that_needs(session, row):
                raise VlmfarmError(ErrorCode.CONFLICT, f"Job {job_id} has not ended, and needs the upload.")
            forget(session, row)
        counters.add(session, counters.DELETIONS, "uploads")


def job_that_needs(session: Session, row: UploadRow) -> str | None:
    open_jobs = select(JobRow.id, JobRow.spec).where(JobRow.status.not_in(ENDED), JobRow.team == row.team)
    mentions = session.execute(open_jobs.where(cast(JobRow.spec, Text).contains(row.upload, autoescape=True)))
    return next((job_id for job_id, spec in mentions if row.upload in named_in(spec)), None)


def forget(session: Session, row: UploadRow) -> None:
    """With the parts that none of its owner's other checkpoints has."""
    session.delete(row)
    sweeps.schedule(session, row.upload, key_of(row.upload))
    if row.parts:
        unshared = set(row.parts) - listed_parts(session, row.owner)
        for part in _stored(session, UploadRow.upload.in_(unshared), row.owner):
            forget(session, part)


def listed_parts(session: Session, owner: str) -> set[str]:
    lists = session.scalars(select(UploadRow.parts).where(UploadRow.owner == owner, UploadRow.parts.is_not(None)))
    return {part for parts in lists for part in parts or ()}


def _stored(session: Session, which: ColumnElement[bool], owner: str | None) -> Sequence[UploadRow]:
    query = select(UploadRow).where(which, ~UploadRow.arriving, _of(owner))
    return session.scalars(query.order_by(UploadRow.upload, UploadRow.owner)).all()


def _of(owner: str | None) -> ColumnElement[bool]:
    return true() if owner is None else UploadRow.owner == owner


def _shown(rows: list[UploadRow]) -> StoredUpload:
    return StoredUpload(
        id=rows[0].upload,
        name=rows[0].name,
        size=rows[0].size,
        rows=rows[0].rows,
        owners=[row.owner for row in rows if row.owner],
        created_at=min(row.created_at for row in rows),
        used_at=max(row.used_at for row in rows),
    )
