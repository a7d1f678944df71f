"""What users do to jobs: submit, cancel, retry, release and delete."""

import secrets
from datetime import UTC, datetime, timedelta

from sqlalchemy import exists, func, select
from sqlalchemy.orm import Session

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import ENDED, Job
from vlmfarm_core.settings import Settings
from vlmfarm_core.spec import JobSpec
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.messages import Task, TaskMessage, send_on_commit
from vlmfarm_storage.records import counters, deliveries, sweeps, teams, transitions, uploads
from vlmfarm_storage.records.views import describe, find_job
from vlmfarm_storage.tables import IdempotencyRow, JobRow, ResultRow

_LONGEST_MODEL_BYTES = 2048
"""PostgreSQL cannot index a much longer text."""
_EPOCH = datetime.fromtimestamp(0, UTC)


def submit(
    database: Database,
    settings: Settings,
    spec: JobSpec,
    sender: str | None = None,
    key: str | None = None,
    upload_owner: str | None = None,
) -> Job:
    """Queues a job. If `sender` has used the idempotency `key` before, gives the answer of that time instead.

    The job may name only the uploads of `upload_owner` or, without one, any that the database shows.
    """
    if (size := len(spec.model.encode())) > _LONGEST_MODEL_BYTES:
        message = f"model: it is {size:,} bytes long in UTF-8, and the limit is {_LONGEST_MODEL_BYTES:,}."
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
    with database.write() as session:
        team = teams.lock_team(session, database.team)
        if answer := _first_answer(session, team.name, sender, key):
            if JobSpec.model_validate(answer.spec).model_dump() != spec.model_dump():
                message = f"This Idempotency-Key was used for job {answer.id}, with another body."
                raise VlmfarmError(ErrorCode.INVALID_REQUEST, message)
            return answer
        teams.require_room_in_queue(session, settings, team)
        teams.require_room_in_store(session, team)
        job = JobRow(
            id=_new_id(session, team.name),
            team=team.name,
            name=spec.name,
            model=spec.model,
            priority=spec.priority,
            spec=spec.model_dump(mode="json", exclude_unset=True),
            submitted_by=sender,
            deadline_at=now(spec.deadline_seconds or settings.deadline_seconds),
        )
        uploads.use(session, job.spec, upload_owner)
        session.add(job)
        session.flush()
        transitions.add_event(session, job, "queued")
        send_on_commit(session, TaskMessage(Task.SIZE, job.id))
        return _answer(session, job, sender, key)


def cancel(database: Database, job_id: str, sender: str | None = None) -> Job:
    """Ends the job at once. Its worker learns of that at its next heartbeat, and can publish nothing."""
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        if job.status not in ENDED:
            transitions.cancel(session, job, f"by {sender}" if sender else "")
        elif job.status != "cancelled":
            raise VlmfarmError(ErrorCode.CONFLICT, f"The job has already {job.status}.")
        return _answer(session, job)


def retry(database: Database, settings: Settings, job_id: str, key: str | None = None) -> Job:
    """Queues a failed or cancelled job again, with a new deadline and all its attempts. `key` is as for `submit`."""
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        team, sender = teams.lock_team(session, job.team), f"retry:{job.id}"
        if answer := _first_answer(session, team.name, sender, key):
            return answer
        if job.status not in ("failed", "cancelled"):
            message = f"Only a failed or cancelled job can be retried, and this one's status is {job.status}."
            raise VlmfarmError(ErrorCode.CONFLICT, message)
        teams.require_room_in_queue(session, settings, team)
        teams.require_room_in_store(session, team)
        job.error = job.started_at = job.finished_at = job.memory = job.disk = None
        job.failures = 0
        job.deadline_at = now(job.spec.get("deadline_seconds") or settings.deadline_seconds)
        transitions.requeue(session, job, "retried", "A retry was asked for.")
        return _answer(session, job, sender, key)


def release(database: Database, job_id: str, sender: str | None = None) -> Job:
    """Publishes a held result. A result that is published already stays as it is."""
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        if job.status != "succeeded":
            raise VlmfarmError(ErrorCode.CONFLICT, f"The job has no result to release: its status is {job.status}.")
        if job.held:
            transitions.release(session, job, f"Released by {sender}." if sender else "Released.")
        return _answer(session, job)


def delete(database: Database, job_id: str) -> None:
    """Forgets a job that has ended, and has its bundle swept unless another job shares it."""
    database.use_reserve()
    with database.write() as session:
        job = find_job(session, job_id, lock=True)
        if job.status not in ENDED:
            raise VlmfarmError(ErrorCode.CONFLICT, f"The job is {job.status}: cancel it first.")
        forget(session, job)


def forget(session: Session, job: JobRow) -> None:
    # The lock keeps another job from starting to share the result.
    result = session.get(ResultRow, job.result_id, with_for_update=True) if job.result_id else None
    deliveries.forget_settled(session, job.id)
    session.delete(job)
    session.flush()
    if result and not session.scalar(select(exists().where(JobRow.result_id == result.id))):
        sweeps.schedule(session, job.id, result.prefix)
        deliveries.withdraw(session, result.id)
        session.delete(result)
    counters.add(session, counters.DELETIONS, "jobs")


def _new_id(session: Session, team: str) -> str:
    """Starts with the database's time in microseconds, and sorts after all the team's other jobs."""
    latest = select(func.max(JobRow.id)).where(JobRow.team == team).scalar_subquery()
    time, latest_id = session.execute(select(now(), latest)).one()
    stamp = max((time - _EPOCH) // timedelta(microseconds=1), int(latest_id[:14], 16) + 1 if latest_id else 0)
    return f"{stamp:014x}{secrets.token_hex(5)}"


def _first_answer(session: Session, team: str, sender: str | None, key: str | None) -> Job | None:
    row = session.get(IdempotencyRow, (_key_owner(team, sender), key)) if key else None
    return Job.model_validate(row.answer) if row else None


def _answer(session: Session, job: JobRow, sender: str | None = None, key: str | None = None) -> Job:
    session.flush()
    answer = describe(session, job)
    if key:
        stored = answer.model_dump(mode="json")
        session.add(IdempotencyRow(sender=_key_owner(job.team, sender), key=key, job_id=job.id, answer=stored))
    return answer


def _key_owner(team: str, sender: str | None) -> str:
    """A revoked token's name may be given to another team."""
    return "/".join(filter(None, (team, sender)))
