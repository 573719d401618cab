"""Files of JSON lines that survive a killed writer, and that several processes can append to."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)


def append(path: Path, row: Mapping[str, Any]) -> None:
    line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
    with open(path, "a+b", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            line = line if file.read(1) == b"\n" else b"\n" + line  # A torn line must not spoil this one too.
        while line:
            line = line[file.write(line) :]


def read(path: Path) -> Iterator[dict[str, Any]]:
    """Each row. A damaged line is skipped, with a warning."""
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif line.strip():
                logger.warning("Line %d of %s is damaged, and was skipped.", number, path)
