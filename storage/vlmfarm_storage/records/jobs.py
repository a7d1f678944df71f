"""What users do to jobs: submit, cancel, retry and delete."""

import secrets
import time

from sqlalchemy import exists, func, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import ENDED, Job
from vlmfarm_core.settings import Settings
from vlmfarm_core.spec import JobSpec
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.records import deliveries, sweeps, transitions
from vlmfarm_storage.records.views import describe, find_job
from vlmfarm_storage.tables import IdempotencyRow, JobRow, ResultRow


def submit(
    database: Database, settings: Settings, spec: JobSpec, sender: str | None = None, key: str | None = None
) -> Job:
    """Queues a job. If `sender` has used the idempotency `key` before, gives the answer of that time instead."""
    try:
        with database.write() as session:
            if key and (answer := _first_answer(session, spec, sender, key)):
                return answer
            _require_room(session, settings)
            job = JobRow(
                id=f"{time.time_ns() // 1000:014x}{secrets.token_hex(5)}",
                name=spec.name,
                model=spec.model,
                priority=spec.priority,
                spec=spec.model_dump(mode="json", exclude_unset=True),
                submitted_by=sender,
                deadline_at=now(spec.deadline_seconds or settings.deadline_seconds),
            )
            session.add(job)
            session.flush()
            answer = describe(session, job)
            if key:
                session.add(
                    IdempotencyRow(sender=sender or "", key=key, job_id=job.id, answer=answer.model_dump(mode="json"))
                )
                session.flush()
            transitions.add_event(session, job, "queued")
            return answer
    except IntegrityError:
        with database.read() as session:  # a request with the same key committed meanwhile
            if key and (answer := _first_answer(session, spec, sender, key)):
                return answer
        raise


def cancel(database: Database, job_id: str, sender: str | None = None) -> Job:
    """Ends the job at once. Its worker learns of that at its next heartbeat, and can publish nothing."""
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        if job.status not in ENDED:
            transitions.cancel(session, job, f"by {sender}" if sender else "")
        elif job.status != "cancelled":
            raise VlmfarmError(ErrorCode.CONFLICT, f"The job has already {job.status}.")
        session.flush()
        return describe(session, job)


def retry(database: Database, settings: Settings, job_id: str) -> Job:
    """Queues a failed or cancelled job again, with a new deadline and all its attempts."""
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        if job.status not in ("failed", "cancelled"):
            message = f"Only a failed or cancelled job can be retried, and this one's status is {job.status}."
            raise VlmfarmError(ErrorCode.CONFLICT, message)
        _require_room(session, settings)
        job.error = job.started_at = job.finished_at = job.memory = job.disk = None
        job.failures = 0
        job.deadline_at = now(job.spec.get("deadline_seconds") or settings.deadline_seconds)
        transitions.requeue(session, job, "retried", "A retry was asked for.")
        session.flush()
        return describe(session, job)


def delete(database: Database, job_id: str) -> None:
    """Forgets a job that has ended, and has its bundle swept unless another job shares it."""
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        if job.status not in ENDED:
            raise VlmfarmError(ErrorCode.CONFLICT, f"The job is {job.status}: cancel it first.")
        # The lock keeps another job from starting to share the result.
        result = session.get(ResultRow, job.result_id, with_for_update=True) if job.result_id else None
        deliveries.forget_settled(session, job_id)
        session.delete(job)
        session.flush()
        if result and not session.scalar(select(exists().where(JobRow.result_id == result.id))):
            sweeps.schedule(session, job_id, result.prefix)
            deliveries.withdraw(session, result.id)
            session.delete(result)


def _first_answer(session: Session, spec: JobSpec, sender: str | None, key: str) -> Job | None:
    if (row := session.get(IdempotencyRow, (sender or "", key))) is None:
        return None
    answer = Job.model_validate(row.answer)
    if JobSpec.model_validate(answer.spec).model_dump() != spec.model_dump():
        message = f"This Idempotency-Key was used for job {answer.id}, with another body."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
    return answer


def _require_room(session: Session, settings: Settings) -> None:
    if session.execute(select(func.count()).where(JobRow.status == "queued")).scalar_one() >= settings.max_queued_jobs:
        message = f"The queue is at its limit of {settings.max_queued_jobs} jobs (VLMFARM_MAX_QUEUED_JOBS)."
        raise VlmfarmError(ErrorCode.QUEUE_FULL, message)
