"""The feed of published models."""

import re

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from vlmfarm_core.manifest import Manifest, Names
from vlmfarm_core.registries import Lineage, PublishedModel
from vlmfarm_storage.database import ALL_TEAMS, Database, lock
from vlmfarm_storage.tables import JobRow, ModelRow, ResultRow

_FEED_LOCK = 0x766C6D67


def add_to_feed(session: Session, job: JobRow, result: ResultRow) -> PublishedModel:
    """Gives the entry that the result has under the job's name, and makes one if there is none."""
    lock(session, _FEED_LOCK)  # So that positions become visible in their order.
    name = _published_name(job.team, job.name or _default_name(job))
    row = session.scalar(select(ModelRow).filter_by(name=name, result_id=result.id))
    if row is None:
        last_position = select(func.max(ModelRow.position))
        last_version = select(func.max(ModelRow.version)).where(ModelRow.name == name)
        row = ModelRow(
            position=(session.scalar(last_position, execution_options=ALL_TEAMS) or 0) + 1,
            name=name,
            team=job.team,
            version=(session.scalar(last_version, execution_options=ALL_TEAMS) or 0) + 1,
            result_id=result.id,
            job_id=job.id,
            parent=job.spec.get("parent"),
            names=Names.of(job.spec).model_dump(),
        )
        session.add(row)
        session.flush()
    return published_model(row, result)


def read_feed(database: Database, after: int, limit: int, name: str | None) -> list[tuple[ModelRow, ResultRow, str]]:
    """Oldest first. With each comes a job that still has the result, through which its files can be had."""
    holder = select(func.min(JobRow.id)).where(JobRow.result_id == ResultRow.id).scalar_subquery()
    query = select(ModelRow, ResultRow, holder).join(ResultRow, ModelRow.result_id == ResultRow.id)
    if name is not None:
        query = query.where(ModelRow.name.in_([name, _published_name(database.team, name)]))
    with database.read() as session:
        rows = session.execute(query.where(ModelRow.position > after).order_by(ModelRow.position).limit(limit))
        return [(model, result, job_id) for model, result, job_id in rows]


def published_model(row: ModelRow, result: ResultRow) -> PublishedModel:
    manifest = Manifest.model_validate_json(result.manifest)
    if row.names:
        manifest = manifest.renamed(Names(**row.names))
    return PublishedModel(
        name=row.name,
        team=row.team,
        version=row.version,
        uri=result.uri,
        result_id=result.id,
        size=result.size,
        lineage=Lineage(
            job_id=row.job_id,
            parent=row.parent,
            source=manifest.source,
            recipe=manifest.recipe,
            calibration=manifest.calibration,
        ),
        quality=manifest.quality,
        published_at=row.created_at,
    )


def _published_name(team: str, name: str) -> str:
    """Registries know no teams, so the name itself must keep them apart."""
    return f"{team}.{name}" if team else name


def _default_name(job: JobRow) -> str:
    last_part = re.split(r"[/:]", job.model.rstrip("/"))[-1][:180]
    return f"{last_part}-{job.spec.get('quantization', {}).get('weight_format', 'int4')}"
