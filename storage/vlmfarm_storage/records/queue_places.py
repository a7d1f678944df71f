"""Why each queued job has not started."""

import math
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from vlmfarm_storage.clock import now
from vlmfarm_storage.records import teams
from vlmfarm_storage.records.workers import live_rooms, why_none_fits
from vlmfarm_storage.tables import JobRow, TeamRow


class Place(NamedTuple):
    waiting: str | None
    why_queued: str


def places_of(session: Session, jobs: Iterable[JobRow]) -> dict[str, Place]:
    """Of those that are queued, by id."""
    if not (queued := {job.id: job for job in jobs if job.status == "queued"}):
        return {}
    names = {job.team for job in queued.values()}
    full = {name: teams.why_no_room_in_store(session, session.get_one(TeamRow, name)) for name in names}
    rooms = live_rooms(session)
    number = func.row_number().over(partition_by=JobRow.team, order_by=(JobRow.priority.desc(), JobRow.id))
    line = select(JobRow.id, number.label("number")).where(JobRow.status == "queued", JobRow.team.in_(names)).subquery()
    places = {}
    for job_id, place, time in session.execute(select(line.c.id, line.c.number, now()).where(line.c.id.in_(queued))):
        job = queued[job_id]
        waiting = why_none_fits(rooms, job.memory or 0, job.disk or 0) or full[job.team]
        places[job_id] = Place(waiting, waiting or _turn(job, place - 1, time))
    return places


def _turn(job: JobRow, ahead: int, time: datetime) -> str:
    if (seconds := math.ceil((job.due_at - time).total_seconds())) > 0:
        turn = f"Next try in {seconds} s."
    elif ahead:
        jobs, verb = ("job", "is") if ahead == 1 else ("jobs", "are")
        turn = f"{ahead:,} {jobs}{' of its team' if job.team else ''} {verb} ahead of it."
    elif job.memory is None:
        turn = "It is next, once a worker has read the model's config."
    else:
        turn = f"It is next{' in its team' if job.team else ''}, and waits for a free slot."
    return f"{turn} It is retrying after {job.message}" if job.failures and job.message else turn
