"""Taking deleted rows out of SQLite's files."""

import logging
import sqlite3
import threading
from contextlib import closing

logger = logging.getLogger(__name__)

_REWRITE_WAIT_SECONDS = 10
_READER_WAIT_SECONDS = 0.2
"""Short, as nobody can write in the meantime."""
_RETRY_SECONDS = 2


class Eraser:
    """For one database file. Its methods block."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._retry: threading.Timer | None = None
        self._is_closed = False
        self._empty_log()  # The last server may have stopped before it could.

    def erase(self) -> None:
        """Call it after a delete. `secure_delete` misses the copies that rows leave as they move between pages."""
        try:
            with closing(sqlite3.connect(self._path, timeout=_REWRITE_WAIT_SECONDS)) as database:
                database.execute("VACUUM")
        except sqlite3.Error as error:
            logger.warning("Pieces of a deleted conversation may stay in the database until the next delete: %s", error)
        self._empty_log()

    def close(self) -> None:
        """Stop trying."""
        with self._lock:
            self._is_closed = True
            if self._retry:
                self._retry.cancel()

    def _empty_log(self) -> None:
        """A reader in mid-transaction still needs the old pages, so this tries again until it has finished."""
        with self._lock:
            if self._is_closed:
                return
            if self._retry:
                self._retry.cancel()
            try:
                with closing(sqlite3.connect(self._path, timeout=_READER_WAIT_SECONDS)) as database:
                    is_blocked, *_ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            except sqlite3.Error as error:
                logger.warning("Deleted conversations may stay in the database's log until the next delete: %s", error)
                return
            if is_blocked:
                self._retry = threading.Timer(_RETRY_SECONDS, self._empty_log)
                self._retry.daemon = True
                self._retry.start()
