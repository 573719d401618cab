"""Telling the user which of their files are not read as they may expect."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from fleet_rlm.driver.helpers.copies import ARCHIVES, BINARY_DOCUMENTS
from fleet_rlm.driver.helpers.formats import BadFile, binary_kind, is_utf8, unread_compression
from fleet_rlm.driver.helpers.lines import open_utf8
from fleet_rlm.errors import ConfigurationError

_FILES = 200
_SAMPLE_BYTES = 2**16
_NAMES = 5
_REMEDY = "Say what it is with --encoding or encoding=, such as cp1252"
_STILL_PACKED = "archives that are encrypted, damaged or only in a folder (to have one read, give its own path)"
_NOTE = re.compile(
    r"^\[\w+ left out (the bytes that are not \S{1,40} in|what is compressed .{1,200}?\)|the rest of .{1,300}?\)): "
    r"(.{1,2000})\]$",
    re.MULTILINE,
)


def check_encoding(encoding: str | None) -> None:
    """Raise unless it is `None` or the name of a text encoding."""
    try:
        b"text".decode("utf-8" if encoding is None else encoding, "replace")
    except (LookupError, TypeError, ValueError):
        raise ConfigurationError(f"encoding must be one such as cp1252 or utf-16-le, not {encoding!r}.") from None


class TextWarnings:
    """Each file is named once."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding = encoding
        self._named: set[str] = set()

    def at_a_glance(self, files: Iterable[tuple[str, str]]) -> list[str]:
        """From the start of the first of `files`, which are names and paths, so that a large input costs no more."""
        names = defaultdict(list)
        for name, path in islice(files, _FILES):
            with suppress(OSError):
                if name.lower().endswith(ARCHIVES):
                    names[_STILL_PACKED].append(name)
                elif not name.lower().endswith(BINARY_DOCUMENTS) and (what := self._left_out_of(path)):
                    names[what].append(name)
        return [warning for what, found in names.items() for warning in self._warnings(what, found)]

    def in_notes(self, output: str) -> list[str]:
        """From what the sandbox's helpers met further on."""
        notes = ((what, re.sub(r" and \d+ more$", "", names).split(", ")) for what, names in _NOTE.findall(output))
        return [warning for what, names in islice(notes, 20) for warning in self._warnings(what, names)]

    def _left_out_of(self, path: str) -> str | None:
        try:
            with open_utf8(path, self._encoding) as file:
                sample = file.read(_SAMPLE_BYTES)
        except BadFile as error:
            return f"the rest of a compressed file ({error.strerror})"
        if compressed := unread_compression(path, sample[:1024]):
            return f"what is {compressed}"
        if re.match(rb"(?:[\t-~]\0){16}|(?:\0[\t-~]){16}", sample):
            return "what has NUL bytes, as UTF-16 with no byte-order mark does (for that, give the encoding utf-16-le)"
        if not binary_kind(sample[:1024]) and not is_utf8(sample):
            return f"the bytes that are not {self._encoding or 'UTF-8'} in"
        return None

    def _warnings(self, what: str, names: list[str]) -> list[str]:
        new = [name for name in names if name.rpartition("/")[2] not in self._named]
        self._named.update(name.rpartition("/")[2] for name in new)
        listed = ", ".join(new[:_NAMES]) + f" and {len(new) - _NAMES} more" * (len(new) > _NAMES)
        if what.startswith("the bytes"):
            return [f"Searches leave out {what} {listed}, so words with them are not found. {_REMEDY}."] if new else []
        return [f"Searches leave out {what}: {listed}."] if new else []
