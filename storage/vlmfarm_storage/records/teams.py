"""Teams: their quotas, and their turns on the workers."""

import re

from sqlalchemy import ColumnElement, exists, func, select, update
from sqlalchemy.orm import Session

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.jobs import TeamUsage
from vlmfarm_core.settings import Settings
from vlmfarm_core.spec import TEAM_PATTERN
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database, lock
from vlmfarm_storage.tables import JobRow, ResultRow, TeamRow, UploadRow


def lock_team(session: Session, name: str) -> TeamRow:
    """Makes the team if it is new. Until the transaction ends, nothing else can use up its quotas."""
    if name and not re.fullmatch(TEAM_PATTERN, name):
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, "A team's name is up to 40 lower-case letters, digits, - and _.")
    lock(session, f"team {name}")
    if (team := session.get(TeamRow, name)) is None:
        session.add(team := TeamRow(name=name))
    return team


def set_quotas(database: Database, name: str, **quotas: int | None) -> None:
    with database.write() as session:
        if not name or session.get(TeamRow, name) is None:
            message = f"There is no team {name!r}. `vlmfarm token create NAME --team TEAM` makes one."
            raise VlmfarmError(ErrorCode.NOT_FOUND, message)
        session.execute(update(TeamRow).filter_by(name=name).values(quotas))


def list_teams(database: Database) -> list[TeamUsage]:
    with database.read() as session:
        return [
            TeamUsage(
                name=team.name,
                queued_jobs=_queued_jobs(session, team),
                max_queued_jobs=team.max_queued_jobs,
                stored_bytes=_stored_bytes(session, team),
                max_stored_bytes=team.max_stored_bytes,
            )
            for team in session.scalars(select(TeamRow).where(TeamRow.name != "").order_by(TeamRow.name)).all()
        ]


def require_room_in_queue(session: Session, settings: Settings, team: TeamRow) -> None:
    limit = settings.max_queued_jobs if team.max_queued_jobs is None else team.max_queued_jobs
    if _queued_jobs(session, team) >= limit:
        setting = "VLMFARM_MAX_QUEUED_JOBS" if team.max_queued_jobs is None else f"the quota of the team {team.name}"
        raise VlmfarmError(ErrorCode.QUEUE_FULL, f"The queue is at its limit of {limit} jobs ({setting}).")


def require_room_in_store(session: Session, team: TeamRow, more_bytes: int = 1) -> None:
    if cause := why_no_room_in_store(session, team, more_bytes):
        raise VlmfarmError(ErrorCode.QUOTA_EXCEEDED, cause)


def why_no_room_in_store(session: Session, team: TeamRow, more_bytes: int = 1) -> str | None:
    if team.max_stored_bytes is None or (stored := _stored_bytes(session, team)) + more_bytes <= team.max_stored_bytes:
        return None
    usage = (
        f"The team {team.name} stores {stored:,} bytes, and its quota of {team.max_stored_bytes:,} has no more room."
    )
    return f"{usage} Delete jobs or uploads."


def in_turn(session: Session, *conditions: ColumnElement[bool]) -> list[str]:
    """The teams that have such jobs queued and may start one: the fewest running first, then the longest wait."""
    own = JobRow.team == TeamRow.name
    running = select(func.count()).where(JobRow.status == "running", own).scalar_subquery()
    waiting = select(TeamRow).where(exists().where(JobRow.status == "queued", own, *conditions))
    teams = session.scalars(waiting.order_by(running, TeamRow.last_turn_at.nulls_first(), TeamRow.name)).all()
    return [team.name for team in teams if not why_no_room_in_store(session, team)]


def record_turn(session: Session, name: str) -> None:
    session.execute(update(TeamRow).filter_by(name=name).values(last_turn_at=now()))


def _queued_jobs(session: Session, team: TeamRow) -> int:
    return session.execute(select(func.count()).where(JobRow.status == "queued", JobRow.team == team.name)).scalar_one()


def _stored_bytes(session: Session, team: TeamRow) -> int:
    bundles = select(func.sum(ResultRow.size)).where(ResultRow.team == team.name)
    uploads = select(func.sum(UploadRow.size)).where(UploadRow.team == team.name, UploadRow.parts.is_(None))
    return sum(int(session.scalar(query) or 0) for query in (bundles, uploads))
