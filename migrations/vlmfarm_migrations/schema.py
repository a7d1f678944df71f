"""Runs Alembic on a connection that the caller owns."""

from functools import cache

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from vlmfarm_core.errors import ErrorCode, VlmfarmError


def _configure(connection: Connection | None) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "vlmfarm_migrations:.")
    return config


def upgrade(connection: Connection) -> None:
    if (current := _current(connection)) and current not in _revisions():
        raise VlmfarmError(ErrorCode.CONFLICT, f"The database is from a later version of vlmfarm (schema {current}).")
    command.upgrade(_configure(connection), "head")


def is_behind(connection: Connection) -> bool:
    """A later schema is not behind: old processes run on it during a rolling upgrade."""
    return _current(connection) in (None, *_revisions()[1:])


def _current(connection: Connection) -> str | None:
    return MigrationContext.configure(connection).get_current_revision()


@cache
def _revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_configure(None)).walk_revisions()]
