"""Leases and back-off, for jobs and deliveries alike.

A claim gives a row a new `fence`, and every later write names it. So whoever has lost the row can change nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from vlmfarm_core.settings import Settings
from vlmfarm_storage.clock import now
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import DeliveryRow, JobRow

_LONGEST_BACK_OFF = 600
_IN_HAND = {JobRow: "running", DeliveryRow: "pending"}


class LeaseLostError(Exception):
    """The work was cancelled, passed its deadline, or went to another process."""


def claim[Row: (JobRow, DeliveryRow)](
    session: Session, table: type[Row], which: ColumnElement[bool], seconds: float, **values: object
) -> Row | None:
    """One conditional UPDATE: of all who try for a row that is due, one gets it."""
    due = update(table).where(which, table.due_at <= now())
    return session.scalar(due.values(lease_ends_at=now(seconds), **values).returning(table))


@contextmanager
def holding[Row: (JobRow, DeliveryRow)](
    database: Database, table: type[Row], row_id: str, fence: int | str
) -> Iterator[tuple[Session, Row]]:
    """A transaction with the row locked, if the lease still stands."""
    with database.write() as session:
        held = select(table).filter_by(id=row_id, fence=fence, status=_IN_HAND[table])
        if (row := session.scalar(held.with_for_update())) is None:
            raise LeaseLostError
        yield session, row


def back_off(settings: Settings, failures: int, at_least: float = 0) -> float:
    """The seconds until the next try."""
    return min(max(settings.retry_seconds * 2.0 ** min(failures - 1, 20), at_least), _LONGEST_BACK_OFF)
