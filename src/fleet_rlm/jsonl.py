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
    return Tail(path).read(is_growing=False)


class Tail:
    """Reads a file that others append to, each time from where it left off."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._number = path, 0, 1

    def read(self, *, is_growing: bool = True) -> Iterator[dict[str, Any]]:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                number, is_whole = self._number, line.endswith(b"\n")
                if row is None and is_growing and not is_whole:
                    return  # Its writer may not be done.
                self._offset, self._number = self._offset + len(line), number + is_whole
                if isinstance(row, dict):
                    yield row
                elif line.strip():
                    logger.warning("Line %d of %s is damaged, and was skipped.", number, self._path)
