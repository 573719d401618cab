"""Saved runs: one file of JSON lines each, with a folder of the same name for the files that the run made."""

import logging
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fleet_rlm.config.storage import HomeSettings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.stored import append_row, read_rows, refuse_newer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def default_folder() -> Path:
    """Where runs are saved, unless `runs_folder` says otherwise."""
    return HomeSettings.load().home / "runs"


def new_run_id() -> str:
    """The time in UTC, so that ids sort by age, and a random part."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


class RunLog:
    """Writes one run. A full disk costs the log, not the run."""

    def __init__(self, folder: Path, run_id: str) -> None:
        folder = folder.expanduser()
        self.path = folder / f"{run_id}.jsonl"
        self.artifacts = folder / run_id
        self._failed = False

    def write(self, row: Mapping[str, Any]) -> None:
        """Add a line. Only the first failure gives a warning."""
        try:
            append_row(self.path, {"version": FORMAT_VERSION, **row})
        except OSError as error:
            if not self._failed:
                logger.warning("The run cannot be saved in %s: %s.", self.path.parent, error.strerror)
            self._failed = True


@dataclass(frozen=True)
class SavedRun:
    """A run as it is read back from its log."""

    id: str
    header: dict[str, Any]
    """The first line; empty if that is damaged."""
    events: list[StreamEvent]

    def summary(self) -> dict[str, Any]:
        """Its `status` is `unfinished` if it is still going, or its process was killed."""
        end = next((event for event in self.events[-1:] if event.is_terminal), None)
        totals = end.payload if end else {}
        return {
            "id": self.id,
            **{name: str(self.header.get(name, "")) for name in ("timestamp", "command", "request", "model")},
            "status": "unfinished" if not end else "done" if end.kind == "final" else end.kind,
            "stopped_by": totals.get("stopped_by"),
            "usage": totals.get("usage") or {},
            "seconds": totals.get("seconds"),
        }


def read_run(path: Path) -> SavedRun:
    """The run in this file. An event that cannot be read is skipped, with a warning."""
    header: dict[str, Any] = {}
    events = []
    for row in read_rows(path):
        refuse_newer(row, FORMAT_VERSION, f"The run {path.stem}")
        if row.get("name") == "run":
            header = row
        elif "kind" in row:
            try:
                events.append(StreamEvent.model_validate(row))
            except ValidationError:
                logger.warning("An event in %s cannot be read, and was skipped.", path)
    return SavedRun(path.stem, header, events)


def saved_runs(folder: Path) -> Iterator[SavedRun]:
    """Newest first. One that cannot be read is skipped, with a warning."""
    for path in _newest_first(folder):
        try:
            yield read_run(path)
        except (ConfigurationError, OSError) as error:
            logger.warning("%s", error)


def find_run(folder: Path, start: str = "") -> SavedRun:
    """The run whose id, or its random last part, starts like this. With no `start`, or `last`, the newest."""
    start = "" if start == "last" else start
    found = [p for p in _newest_first(folder) if p.stem.startswith(start) or p.stem.split("-")[-1].startswith(start)]
    if not found:
        raise ConfigurationError(f"There is no run {start!r} in {folder}." if start else "There are no runs.")
    if start and len(found) > 1:
        newest = ", ".join(path.stem for path in found[:3])
        raise ConfigurationError(f"{len(found)} runs start with {start!r}, such as {newest}. Give more of the id.")
    return read_run(found[0])


def _newest_first(folder: Path) -> list[Path]:
    """An id has the time in whole seconds."""
    paths = filter(Path.is_file, folder.glob("*.jsonl"))
    return sorted(paths, key=lambda path: (path.stem.rpartition("-")[0], path.stat().st_mtime_ns), reverse=True)
