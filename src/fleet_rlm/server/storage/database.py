"""Opening the database, and bringing its schema up to date."""

import sqlite3
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
import sqlalchemy as sa
import tenacity
from sqlalchemy.exc import ArgumentError, DBAPIError

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.stored import make_private_folder

_WAIT_SECONDS = 10
_MIGRATION_LOCK = 0x666C656574


def open_database(address: str) -> sa.Engine:
    """Safe when several processes do it at once: one migrates, and the others wait for it."""
    engine = _engine(address)
    config = alembic.config.Config()
    config.set_main_option("script_location", "fleet_rlm.server.storage:migrations")
    try:
        with engine.begin() as connection:
            config.attributes["connection"] = connection
            if engine.name == "postgresql":
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            alembic.command.upgrade(config, "head")
    except DBAPIError as error:
        engine.dispose()
        raise ConfigurationError(f"The database cannot be opened: {error.orig}") from error
    except alembic.util.CommandError as error:
        engine.dispose()
        raise ConfigurationError(f"The database was written by a newer fleet-rlm. Upgrade. ({error})") from error
    return engine


def _engine(address: str) -> sa.Engine:
    try:
        url = sa.make_url(address)
    except (ArgumentError, ValueError):
        url = sa.make_url("unknown://")
    kind = url.get_backend_name()
    if kind in ("postgres", "postgresql"):
        try:
            return sa.create_engine(
                url.set(drivername="postgresql+psycopg"),
                connect_args={"connect_timeout": _WAIT_SECONDS, "tcp_user_timeout": _WAIT_SECONDS * 1000},
                pool_pre_ping=True,
                hide_parameters=True,
            )
        except ImportError:
            raise ConfigurationError('PostgreSQL needs its driver. In a clone: pip install ".[postgres]"') from None
    if kind != "sqlite" or url.database in (None, "", ":memory:"):
        raise ConfigurationError("DATABASE_URL must be postgresql://user:password@host/name or sqlite:///file.")
    path = Path(str(url.database))
    try:
        make_private_folder(path.parent)
        if not path.exists():  # Closing a file that is open in SQLite would drop its locks.
            path.touch(mode=0o600)
    except OSError as error:
        raise ConfigurationError(f"The database cannot be opened: {error}") from error
    engine = sa.create_engine(
        url.set(drivername="sqlite"),
        connect_args={"timeout": _WAIT_SECONDS, "isolation_level": None},
        hide_parameters=True,
    )
    sa.event.listen(engine, "connect", _prepare_sqlite)
    # A transaction that takes the write lock only later fails at once if another process has written since.
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine


@tenacity.retry(  # SQLite does not wait for the lock that a change of journal mode needs.
    retry=tenacity.retry_if_exception_message(match="database is locked"),
    wait=tenacity.wait_random(0, 0.1),
    stop=tenacity.stop_after_delay(_WAIT_SECONDS),
    reraise=True,
)
def _prepare_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
