"""Saved runs: one file of JSON lines each, with a folder of the same name for the files that the run made."""

import logging
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fleet_rlm import jsonl
from fleet_rlm.config import load_settings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


def default_folder() -> Path:
    return load_settings().home / "runs"


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"


class RunLog:
    """Writes one run. A full disk costs the log, not the run."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self.path = folder / f"{run_id}.jsonl"
        self.artifacts = folder / run_id
        self._failed = False

    def write(self, row: Mapping[str, Any]) -> None:
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            jsonl.append(self.path, {"version": FORMAT_VERSION, **row})
        except OSError as error:
            if not self._failed:
                logger.warning("The run cannot be saved in %s: %s.", self.path.parent, error.strerror)
            self._failed = True
