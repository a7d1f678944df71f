"""Deletes jobs and uploads by age, and tells workers which jobs' data they may still cache."""

from collections.abc import Collection
from contextlib import suppress
from itertools import islice

from pydantic import ValidationError
from sqlalchemy import ColumnElement, and_, or_, select

from vlmfarm_core.checkpoints import CheckpointListing
from vlmfarm_core.settings import Settings
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.layout import UPLOADS
from vlmfarm_storage.objects import ObjectStore
from vlmfarm_storage.records import attempts, counters, jobs, sweeps, teams, uploads
from vlmfarm_storage.sources.access import CHECKPOINT_ID
from vlmfarm_storage.tables import JobRow, SweepRow, UploadRow

_DAY = 24 * 3600
_IDS_AT_ONCE = 1000


def expire_jobs(database: Database, settings: Settings) -> None:
    published = and_(JobRow.status == "succeeded", ~JobRow.held)
    for days, which in ((settings.job_retention_days, ~published), (settings.model_retention_days, published)):
        if days:
            database.use_reserve()
            for session, job in attempts.each_job(database, which, JobRow.finished_at < now(-days * _DAY)):
                jobs.forget(session, job)


def expire_uploads(database: Database, settings: Settings) -> None:
    """Also, after a day, what was broken off: bytes that never arrived, and parts that no checkpoint lists."""
    is_whole = UploadRow.upload.contains("_", autoescape=True)  # A part's id is a bare SHA-256.
    _expire_uploads(database, or_(UploadRow.arriving, ~is_whole), days=1)
    if settings.upload_retention_days:
        _expire_uploads(database, is_whole, settings.upload_retention_days)


def adopt_uploads(database: Database, store: ObjectStore) -> None:
    """Records the uploads that an earlier version stored, so that they can be used, listed and deleted."""
    with database.read() as session:
        known = {uploads.key_of(one) for one in session.scalars(select(UploadRow.upload).where(UploadRow.size >= 0))}
    for stored in (found for found in store.list(UPLOADS) if found.key not in known):
        upload = stored.key.removesuffix("/bytes").rpartition("/")[2]
        if stored.key != uploads.key_of(upload):
            continue
        size, parts = stored.size, None
        if CHECKPOINT_ID.fullmatch(upload):
            with suppress(FileNotFoundError, ValidationError):  # A job would name the damage.
                listing = CheckpointListing.model_validate_json(store.read(stored.key))
                size, parts = listing.size, listing.parts
        with database.write() as session:
            sweeps.hold_off(session, stored.key)
            if session.scalar(select(SweepRow.id).filter_by(prefix=stored.key)) or not store.exists(stored.key):
                continue
            rows = session.scalars(select(UploadRow).filter_by(upload=upload)).all()
            for row in rows or [UploadRow(upload=upload, owner="")]:
                row.size, row.parts, row.created_at, row.used_at = size, parts, now(), now()
                session.add(row)


def jobs_with_their_data(database: Database, job_ids: Collection[str]) -> set[str]:
    """Those that have not been deleted, and name no upload that has."""
    kept, remaining = set(), iter(job_ids)
    with database.read() as session:
        stored = set(session.scalars(select(UploadRow.upload)))
        while some := list(islice(remaining, _IDS_AT_ONCE)):
            specs = session.execute(select(JobRow.id, JobRow.spec).where(JobRow.id.in_(some)))
            kept |= {job_id for job_id, spec in specs if stored.issuperset(uploads.named_in(spec))}
    return kept


def _expire_uploads(database: Database, which: ColumnElement[bool], days: float) -> None:
    old = select(UploadRow).where(which, UploadRow.used_at < now(-days * _DAY))
    with database.read() as session:
        rows = session.scalars(old).all()
        listed = {owner: uploads.listed_parts(session, owner) for owner in {row.owner for row in rows}}
    for found in (row for row in rows if row.upload not in listed[row.owner]):
        with database.write() as session:
            teams.lock_team(session, found.team)
            row = session.scalar(old.filter_by(upload=found.upload, owner=found.owner))
            if row and not uploads.job_that_needs(session, row):
                uploads.forget(session, row)
                counters.add(session, counters.DELETIONS, "uploads")
