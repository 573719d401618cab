"""The record of a run: its plans, replies and tool results, whole. It is read only to resume the run or to follow it.

It is a folder with `record.jsonl`, copies of the inputs that came through pipes, and an empty file named after each
attempt: the run that began it, and those that resumed it.
"""

import json
import logging
import shutil
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.hosts import IS_WINDOWS, remove_folder
from fleet_rlm.runs.runlog import RunLog
from fleet_rlm.stored import append_row, make_private_folder, open_private, read_rows, refuse_newer, try_lock

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_BYTES = 256 * 2**20
MAX_BYTES_OF_ALL = 2**30
MAX_DAYS = 30
_FOLDER, _ROWS, _LOCK, _ATTEMPT = ".records", "record.jsonl", "lock", ".attempt"


class Record:
    """Held by one process at a time, until `close`. A full disk costs the record, not the run."""

    def __init__(self, folder: Path, rows: Iterable[dict[str, Any]] = ()) -> None:
        """With no more than this it is in memory only."""
        self.folder, self.rows = folder, list(rows)
        self._room, self._writing = 0, threading.RLock()
        self._lock: Any = None

    @classmethod
    def read(cls, runs_folder: Path, run_id: str) -> Self | None:
        """That of this attempt, if it has one."""
        if not (folder := _folder_of(runs_folder, run_id)):
            return None
        record = cls(folder)
        record._load()
        return record if record.of_kind("request") else None

    def of_kind(self, kind: str) -> list[dict[str, Any]]:
        """In the order in which they were added."""
        return [row for row in self.rows if row.get("kind") == kind]

    def take_over(self) -> None:
        """Go on writing a record that was read."""
        if not (lock := try_lock(self.folder / _LOCK)):
            raise ConfigurationError("That run is still going, or is being resumed. Wait for it, or stop it first.")
        self._lock, self._room = lock, MAX_BYTES - _size(self.folder)
        self._load()  # Its last holder may have added to it since.

    def begin(self, runs_folder: Path, run_id: str) -> None:
        """Store it for this run: as a new record with the rows so far, unless it was taken over."""
        try:
            if not self._lock:
                make_private_folder(runs_folder)
                make_private_folder(runs_folder / _FOLDER)
                make_private_folder(folder := runs_folder / _FOLDER / run_id)
                self.folder, self._lock, self._room = folder, try_lock(folder / _LOCK), MAX_BYTES
                for row in self.rows:
                    self._write(row)
            open_private(self.folder / f"{run_id}{_ATTEMPT}", "wb").close()
            _prune(self.folder.parent)
        except OSError as error:
            self._give_up(error)

    def add(self, row: dict[str, Any]) -> None:
        """Add a row. If there is no room for its `value`, it goes without."""
        with self._writing:
            if len(row.get("value", "")) > max(self._room, 0):
                row = {name: item for name, item in row.items() if name != "value"}
            if self._lock:
                try:
                    self._write(row)
                except OSError as error:
                    self._give_up(error)

    def keep(self, source: Path, name: str) -> None:
        """Copy a file to this relative name, with its time of change, if there is room."""
        target = self.folder / name
        with suppress(OSError), self._writing:
            if self._lock and not target.exists() and (size := source.stat().st_size) <= self._room:
                self._room -= size
                with open_private(draft := target.parent / ".draft", "wb") as new, source.open("rb") as old:
                    shutil.copyfileobj(old, new)
                shutil.copystat(source, draft)
                draft.chmod(0o600)
                draft.replace(target)

    def close(self) -> None:
        """Let another process have it."""
        with self._writing:
            if self._lock:
                self._lock.release()
            self._lock = None

    def _load(self) -> None:
        self.rows = list(read_rows(self.folder / _ROWS)) if (self.folder / _ROWS).exists() else []
        for row in self.rows:
            refuse_newer(row, FORMAT_VERSION, f"The record of the run {self.folder.name}")

    def _write(self, row: Mapping[str, Any]) -> None:
        self._room -= len(json.dumps(row))
        append_row(self.folder / _ROWS, {**row, "version": FORMAT_VERSION})

    def _give_up(self, error: OSError) -> None:
        logger.warning("The run cannot be recorded in %s: %s.", self.folder.parent, error.strerror)
        self.close()


def has_record(runs_folder: Path, run_id: str) -> bool:
    """Whether this attempt was recorded, and its record is still there."""
    return _folder_of(runs_folder, run_id) is not None


def remove_run(runs_folder: Path, run_id: str) -> None:
    """Its log, its files and its record. A record that a later attempt has taken over is that one's."""
    if folder := _folder_of(runs_folder, run_id):
        newest = max(folder.glob(f"*{_ATTEMPT}"), key=lambda path: path.stat().st_mtime_ns)
        if newest.stem != run_id:
            (folder / f"{run_id}{_ATTEMPT}").unlink()
        elif not _remove(folder):
            raise ConfigurationError(f"The run {run_id} is still going. Stop it first.")
    log = RunLog(runs_folder, run_id)
    if log.artifacts.is_dir():
        shutil.rmtree(log.artifacts)
    log.path.unlink()


def _folder_of(runs_folder: Path, run_id: str) -> Path | None:
    folders = (runs_folder / _FOLDER).glob("*")
    return next((folder for folder in folders if (folder / f"{run_id}{_ATTEMPT}").exists()), None)


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _remove(folder: Path) -> bool:
    """False if it is in use."""
    if lock := try_lock(folder / _LOCK):
        try:
            shutil.rmtree(folder, ignore_errors=IS_WINDOWS)
        finally:
            lock.release()
        if IS_WINDOWS:  # The lock's own file could not go while it was open.
            remove_folder(folder)
    return bool(lock)


def _prune(records: Path) -> None:
    """Remove those that are too old, and the oldest of those that take too much room."""
    known = []
    for folder in records.iterdir():
        with suppress(OSError):  # Another process is removing it, or has only just made it.
            known.append(((folder / _ROWS).stat().st_mtime, _size(folder), folder))
    total = 0
    for changed, size, folder in sorted(known, reverse=True):
        total += size
        if total > MAX_BYTES_OF_ALL or time.time() - changed > MAX_DAYS * 86400:
            with suppress(OSError):
                _remove(folder)
