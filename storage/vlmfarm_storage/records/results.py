"""A model's results, for comparing them. `model/` counts as `model`."""

import hashlib

from sqlalchemy import func, select

from vlmfarm_core.jobs import Page, ResultSummary
from vlmfarm_core.manifest import Manifest
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import JobRow, ResultRow


def models_with_results(database: Database) -> list[str]:
    """The one with the newest result first."""
    models = select(JobRow.model).where(JobRow.status == "succeeded").group_by(JobRow.model)
    with database.read() as session:
        names = session.scalars(models.order_by(func.max(JobRow.id).desc()))
        return list(dict.fromkeys(name.removesuffix("/") for name in names))


def list_results(database: Database, model: str, after: str | None, limit: int) -> Page[ResultSummary]:
    """Newest first, and each once, however many jobs share it."""
    own = JobRow.model.in_([name := model.removesuffix("/"), f"{name}/"])
    oldest = select(func.min(JobRow.id)).where(own, JobRow.status == "succeeded").group_by(JobRow.result_id)
    query = select(JobRow, ResultRow.manifest).join(ResultRow).where(JobRow.id.in_(oldest))
    if after:
        query = query.where(JobRow.id < after)
    with database.read() as session:
        rows = session.execute(query.order_by(JobRow.id.desc()).limit(limit + 1)).all()
    results = [_summary(job, Manifest.model_validate_json(manifest)) for job, manifest in rows[:limit]]
    return Page[ResultSummary](items=results, next=results[-1].id if len(rows) > limit else None)


def _summary(job: JobRow, manifest: Manifest) -> ResultSummary:
    weights = [file for file in manifest.files if file.path.endswith(".bin")]
    return ResultSummary(
        id=job.id,
        name=job.name,
        spec=job.spec,
        size=manifest.size,
        weights_size=sum(file.size for file in weights),
        weights_digest=hashlib.sha256("".join(sorted(file.sha256 for file in weights)).encode()).hexdigest(),
        source=manifest.source,
        recipe=manifest.recipe,
        quality=manifest.quality,
        speed=manifest.speed,
    )
