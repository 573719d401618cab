"""Open files and databases in a copy that takes over: each is made to agree with the disk, or is closed and named."""

from __future__ import annotations

import fcntl
import io
import os
import sys
import threading
from contextlib import suppress

from .heap import instances, of_types

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from .open_file import OpenFile

_SIDE_FILES = ("-journal", "-wal", "-shm", ".wal")  # SQLite's and DuckDB's
_SQLITE_TEMPORARY = "etilqs_"
_COMPRESSORS = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"))


def disable(descriptors: Iterable[int]) -> None:
    """Every use fails, and the number stays taken.

    The stand-in is a file of some size: SQLite deletes a journal that looks empty, and leaves one that it cannot read.
    """
    python = "/proc/self/exe" if sys.platform == "linux" else sys.executable
    unusable = os.open(python, getattr(os, "O_PATH", os.O_RDONLY))
    for descriptor in descriptors:
        os.dup2(unusable, descriptor, inheritable=False)
    os.close(unusable)


class Recovery:
    def __init__(self, *, forked: bool, may_rewind: bool, threads_lost: bool) -> None:
        self._forked = forked
        self._may_rewind = may_rewind
        self._threads_lost = threads_lost
        self._closing: list[OpenFile] = []
        self._closed: list[str] = []
        self._rewound: list[str] = []
        self._read_only: list[str] = []
        self._unlocked: list[str] = []
        self._changed: list[str] = []

    def run(self, files: list[OpenFile], since_ns: int) -> dict[str, list[str]]:
        """Returns what the model has to know, as names under headings."""
        groups: dict[str, list[OpenFile]] = {}
        for file in files:
            groups.setdefault(_main_name(file.name), []).append(file)
        compressed = _compressed_descriptors() if any(file.appends for file in files) else set()
        for name, group in groups.items():
            is_sqlite = any(file.is_sqlite() or file.name == f"{name}-journal" for file in group)
            if os.path.basename(name).startswith(_SQLITE_TEMPORARY):  # It has no lock, and no journal to recover from.
                if self._forked or any(file.has_changed() for file in group):
                    self._closing += group
                    self._closed.append("SQLite's temporary tables (they now give a disk I/O error)")
            elif is_sqlite or any(file.locks for file in group):
                self._recover_together(name, group, is_sqlite)
            else:
                for file in group:
                    self._recover(file, is_log=file.appends and file.descriptor not in compressed)
        self._close()
        self._close_shelves(since_ns)
        return {
            "Closed, with anything not yet flushed or committed; open or connect again": self._closed,
            "Open files cut back to where they were, so that writing can go on": self._rewound,
            "Now read-only, as the original writes to them; open them again to write": self._read_only,
            "File locks lost; take them again": self._unlocked,
            "Open files that have changed on disk": self._changed,
        }

    def _recover(self, file: OpenFile, *, is_log: bool) -> None:
        flags, changed = file.flags, file.has_changed()
        if file.writes and not is_log and (changed or self._forked):
            if self._forked and file.flags == os.O_RDWR:
                flags = os.O_RDONLY
                self._read_only.append(file.name)
            elif not self._forked and self._may_rewind and file.rewind():
                self._rewound.append(file.name)
            else:
                self._closing.append(file)
                self._closed.append(file.name)
                return
        elif changed:
            self._changed.append(file.name)
        file.reopen(flags)
        file.seek_back()
        if file.may_hold_lock:
            self._unlocked.append(file.name)

    def _recover_together(self, name: str, group: list[OpenFile], is_sqlite: bool) -> None:
        """What was read under a lock still holds only if the lock can be had again, and nothing has been written."""
        for file in group:  # All first, since closing a descriptor drops the process's locks on that file.
            file.reopen(file.flags)
            file.seek_back()
        exclusive = any(kind == fcntl.F_WRLCK for file in group for kind, _, _ in file.locks)
        doubtful = any(file.may_hold_lock for file in group)
        relocked = not doubtful and not (self._forked and exclusive) and all(file.retake_locks() for file in group)
        changed = any(file.has_changed() for file in group if file.name != f"{name}-shm")  # Readers write to that.
        idle = is_sqlite and not any(file.locks or file.name != name for file in group)  # It looks before it reads.
        if not relocked or (changed and not idle):
            self._closing += group
            self._closed.append(name)
        elif changed:
            self._changed.append(name)

    def _close(self) -> None:
        """The descriptors go first, so that closing the objects writes nothing."""
        import gc

        if not self._closing:
            return
        descriptors = {file.descriptor for file in self._closing}
        disable(descriptors)
        for raw in of_types([io.FileIO], gc.get_objects()):
            if not raw.closed and raw.fileno() in descriptors:
                with suppress(OSError):
                    raw.close()  # Or a buffer above it would still take writes.
        # SQLite shares its idea of a file's locks within a process, so an old connection would mislead a new one.
        cursors = instances("sqlite3", "Cursor")  # One that is part-way through would keep its connection open.
        for connection in instances("sqlite3", "Connection"):
            if not (self._threads_lost and _is_stuck(connection)) and self._uses_closed_file(connection):
                for part in [*(cursor for cursor in cursors if cursor.connection is connection), connection]:
                    with suppress(Exception):
                        part.close()

    def _uses_closed_file(self, connection: Any) -> bool:
        sqlite3 = sys.modules["sqlite3"]
        text_factory, connection.text_factory = connection.text_factory, os.fsdecode
        try:
            rows = sqlite3.Cursor(connection).execute("pragma database_list").fetchall()
            return any(os.path.realpath(path) in self._closed for _, _, path in rows if path)
        except sqlite3.Error as error:
            return isinstance(error, sqlite3.OperationalError)
        finally:
            connection.text_factory = text_factory

    def _close_shelves(self, since_ns: int) -> None:
        """`dbm.dumb` holds no descriptor, only an index of where its values were."""
        for shelf in instances("dbm.dumb", "_Database"):
            with suppress(OSError, AttributeError):
                changed = os.stat(shelf._datfile).st_mtime_ns > since_ns
                if shelf._index is not None and (changed or (self._forked and not shelf._readonly)):
                    shelf._index = None
                    self._closed.append(os.path.abspath(os.fsdecode(shelf._datfile)).removesuffix(".dat"))


def _main_name(name: str) -> str:
    return next((name.removesuffix(suffix) for suffix in _SIDE_FILES if name.endswith(suffix)), name)


def _compressed_descriptors() -> set[int]:
    found = set()
    for module, name in _COMPRESSORS:
        for stream in instances(module, name):
            with suppress(OSError, ValueError, AttributeError):
                found.add(stream.fileno())
    return found


def _is_stuck(connection: Any) -> bool:
    """A lost thread may have been inside it, and then any call waits for ever."""

    def probe() -> None:
        with suppress(Exception):
            connection.execute("-- nothing")

    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(1)
    return thread.is_alive()
