"""Totals for /metrics, raised in the transactions that they count."""

from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy import select, text
from sqlalchemy.orm import Session

from vlmfarm_core.progress import Stage
from vlmfarm_storage.database import Database
from vlmfarm_storage.tables import CounterRow

ATTEMPTS = "attempts"
DELETIONS = "deletions"
JOB_FAILURES = "job_failures"
STAGE_RUNS = "stage_runs"
STAGE_SECONDS = "stage_seconds"

_ADD = text(
    "INSERT INTO counters (name, label, value) VALUES (:name, :label, :value)"
    " ON CONFLICT (name, label) DO UPDATE SET value = counters.value + excluded.value"
)


def add(session: Session, name: str, label: str) -> None:
    session.execute(_ADD, {"name": name, "label": str(label), "value": 1})


def add_timings(session: Session, timings: Mapping[Stage, float]) -> None:
    rows = [
        {"name": name, "label": stage, "value": value}
        for stage, seconds in sorted(timings.items())  # one order, so that no two transactions deadlock
        for name, value in ((STAGE_RUNS, 1.0), (STAGE_SECONDS, seconds))
    ]
    session.execute(_ADD, rows)


def read_counters(database: Database) -> Mapping[str, dict[str, float]]:
    totals: defaultdict[str, dict[str, float]] = defaultdict(dict)
    with database.read() as session:
        for row in session.scalars(select(CounterRow).order_by(CounterRow.label)):
            totals[row.name][row.label] = row.value
    return totals
