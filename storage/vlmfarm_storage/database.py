"""Transactions on PostgreSQL or SQLite."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Engine, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, IntegrityError, ProgrammingError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import Session

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.redaction import redact
from vlmfarm_migrations import schema

_MIGRATION_LOCK = 0x766C6D66


class Database:
    """An outage is raised as a VlmfarmError with the code `storage_unavailable`."""

    def __init__(self, url: str, delivery_targets: Sequence[str] = ()) -> None:
        self._info = {"delivery_targets": delivery_targets}  # who is told when a transaction ends a job
        address = _parse(url)
        self.file = Path(address.database or "") if address.get_backend_name() == "sqlite" else None
        self.engine = _sqlite_engine(address, self.file) if self.file else _postgresql_engine(address)

    @contextmanager
    def read(self) -> Iterator[Session]:
        try:
            with Session(self.engine, expire_on_commit=False, info=self._info) as session:
                yield session
        except (IntegrityError, ProgrammingError, DataError):
            raise  # the statement's fault, and no outage
        except (DBAPIError, PoolTimeoutError) as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot use the database: {redact(cause)}") from error

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits at the end. Rows that are read `with_for_update` stay as they are until then."""
        with self.read() as session, session.begin():
            if self.file:
                session.execute(text("BEGIN IMMEDIATE"))  # SQLite has no row locks
            yield session

    def migrate(self) -> None:
        """Brings the schema up to date. Several processes may do so at once."""
        if self.file:
            with FileLock(f"{self.file}.lock"), self.read() as session:
                session.execute(text("PRAGMA journal_mode = WAL"))
        with self.write() as session:
            if not self.file:
                session.execute(text(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"))
            schema.upgrade(session.connection())

    def check(self) -> None:
        """Raises unless the database answers and has this version's tables."""
        with self.read() as session:
            if schema.is_behind(session.connection()):
                raise VlmfarmError(ErrorCode.CONFLICT, "The database's schema is out of date: run `vlmfarm migrate`.")


def _parse(url: str) -> URL:
    try:
        address = make_url(url)
    except (ArgumentError, ValueError):
        address = URL.create("unknown")
    if address.get_backend_name() in ("postgres", "postgresql"):
        return address.set(drivername="postgresql+psycopg")
    if address.get_backend_name() == "sqlite" and address.database:
        return address
    forms = "postgresql://user:password@host/name or sqlite:///path"
    raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"VLMFARM_DATABASE_URL must look like {forms}.")


def _sqlite_engine(address: URL, file: Path) -> Engine:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VlmfarmError(ErrorCode.INVALID_REQUEST, f"Cannot make {file.parent}: {error.strerror}.") from error
    engine = create_engine(address, connect_args={"timeout": 30}, pool_size=10, hide_parameters=True)
    _on_connect(engine, "PRAGMA foreign_keys = ON")
    return engine


def _postgresql_engine(address: URL) -> Engine:
    # Without these, a server that is cut off would hold a caller for a quarter of an hour.
    timeouts = {
        "connect_timeout": "5",
        "keepalives_idle": "10",
        "keepalives_interval": "5",
        "tcp_user_timeout": "20000",
    }
    address = address.set(query={**timeouts, **address.query})
    engine = create_engine(address, pool_pre_ping=True, pool_size=10, hide_parameters=True)
    # A frozen process must not keep a job's row locked.
    _on_connect(engine, "SET idle_in_transaction_session_timeout = '10s'")
    return engine


def _on_connect(engine: Engine, statement: str) -> None:
    @event.listens_for(engine, "connect")
    def run(connection: Any, _: object) -> None:
        connection.execute(statement)
        connection.commit()
