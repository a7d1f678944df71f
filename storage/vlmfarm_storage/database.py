"""Transactions on PostgreSQL or SQLite."""

import copy
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from sqlalchemy import URL, Engine, create_engine, event, func, make_url, select, text
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, IntegrityError, ProgrammingError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.orm import ORMExecuteState, Session, with_loader_criteria

from vlmfarm_core.errors import ErrorCode, VlmfarmError
from vlmfarm_core.redaction import redact
from vlmfarm_migrations import schema
from vlmfarm_storage.messages import TaskMessage, messages_of
from vlmfarm_storage.tables import TeamOwned

ALL_TEAMS: dict[str, Any] = {"all_teams": True}
"""Execution options for the few statements that must see past their team."""
_MIGRATION_LOCK = 0x766C6D66
_RESERVE_BYTES = 2 * 2**20


class Database:
    """An outage is raised as a VlmfarmError with the code `storage_unavailable`."""

    def __init__(
        self, url: str, delivery_targets: Sequence[str] = (), send: Callable[[TaskMessage], None] = lambda message: None
    ) -> None:
        self.team = ""
        self._send = send
        self._info = {"delivery_targets": delivery_targets}  # who is told when a transaction ends a job
        address = _parse(url)
        self.file = Path(address.database or "") if address.get_backend_name() == "sqlite" else None
        self.engine = _sqlite_engine(address, self.file) if self.file else _postgresql_engine(address)

    def of_team(self, team: str) -> Self:
        """A view in which no statement finds another team's rows. Without a team, it has everything."""
        view = copy.copy(self)
        view.team = team
        return view

    @contextmanager
    def read(self) -> Iterator[Session]:
        try:
            with Session(self.engine, expire_on_commit=False, info=self._info) as session:
                if self.team:
                    event.listen(session, "do_orm_execute", self._keep_to_team)
                yield session
        except IntegrityError, ProgrammingError, DataError:
            raise  # the statement's fault, and no outage
        except (DBAPIError, PoolTimeoutError) as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            raise VlmfarmError(ErrorCode.STORAGE_UNAVAILABLE, f"Cannot use the database: {redact(cause)}") from error

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Commits at the end. Rows that are read `with_for_update` stay as they are until then."""
        # SQLite has no row locks. On PostgreSQL a frozen process must not keep one; LOCAL works through a pooler.
        opening = "BEGIN IMMEDIATE" if self.file else "SET LOCAL idle_in_transaction_session_timeout = '10s'"
        with self.read() as session, session.begin():
            session.execute(text(opening))
            yield session
        for message in messages_of(session):
            self._send(message)

    def keep_reserve(self) -> None:
        """Sets aside some of SQLite's disk, since deleting needs room too."""
        reserve = Path(f"{self.file}.reserve")
        if self.file and not reserve.exists() and shutil.disk_usage(self.file.parent).free > 2 * _RESERVE_BYTES:
            with suppress(OSError):
                reserve.write_bytes(bytes(_RESERVE_BYTES))

    def use_reserve(self) -> None:
        """Call it before a transaction that frees space."""
        if self.file and shutil.disk_usage(self.file.parent).free < _RESERVE_BYTES:
            Path(f"{self.file}.reserve").unlink(missing_ok=True)

    def migrate(self) -> None:
        """Brings the schema up to date. Several processes may do so at once."""
        if self.file:
            with FileLock(f"{self.file}.lock"), self.read() as session:
                session.execute(text("PRAGMA journal_mode = WAL"))
        with self.write() as session:
            lock(session, _MIGRATION_LOCK)
            schema.upgrade(session.connection())

    def check(self) -> None:
        """Raises unless the database answers and has this version's tables."""
        with self.read() as session:
            if schema.is_behind(session.connection()):
                raise VlmfarmError(ErrorCode.CONFLICT, "The database's schema is out of date: run `vlmfarm migrate`.")

    def _keep_to_team(self, state: ORMExecuteState) -> None:
        if not (state.is_insert or state.is_column_load or state.execution_options.get("all_teams")):
            for table in TeamOwned.__subclasses__():
                own_rows = with_loader_criteria(table, table.team == self.team, include_aliases=True)
                state.statement = state.statement.options(own_rows)


def lock(session: Session, name: int | str) -> None:
    """Held until the transaction ends. SQLite has one writer anyway."""
    if session.get_bind().dialect.name == "postgresql":
        session.execute(
            select(func.pg_advisory_xact_lock(zlib.crc32(name.encode()) if isinstance(name, str) else name))
        )


def _parse(url: str) -> URL:
    try:
        address = make_url(url)
    except ArgumentError, ValueError:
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
    event.listen(engine, "connect", lambda connection, _: connection.execute("PRAGMA foreign_keys = ON"))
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
    unprepared = {"prepare_threshold": None}  # A pooler may give each transaction another server connection.
    return create_engine(address, connect_args=unprepared, pool_pre_ping=True, pool_size=10, hide_parameters=True)
