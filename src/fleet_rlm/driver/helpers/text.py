"""Looking into long strings, and collecting what is found."""

from __future__ import annotations

import os
import re
import sys
import time

from . import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .files import Path

_buffers: dict[str, list[Any]] = {}
_noted: dict[str, float] = {}


def plain(text: str) -> str:
    """The text without a byte-order mark, and with LF for CRLF."""
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}. For a file, pass read_file(path).")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def split_lines(text: str) -> list[str]:
    """`splitlines` would also break at a progress bar's CRs, at form feeds, and at U+2028 inside JSON."""
    text = plain(text)
    return text.split("\n" if "\n" in text else "\r")


def text_of(given: Path, helper: str) -> str:
    """The text itself, or that of the file which it names."""
    if isinstance(given, os.PathLike):
        return files.read_file(given)
    # The host has the chunkers too. There a string may be a stranger's, and must never open a file.
    if files.IN_SANDBOX and files.is_path(given) and os.path.isfile(files.as_stored(given)):
        note(f"{helper} was given a file's name, and read the file")
        return files.read_file(given)
    if files.is_paths(given):
        raise TypeError(f"{helper} takes one text or file, not a list of paths. Call it for each file.")
    return given


def note(message: str) -> None:
    """A loop says it once, not once for each line."""
    if time.monotonic() - _noted.get(message, -1.0) >= 1:
        print(f"[{message}]", file=sys.stderr)
    _noted[message] = time.monotonic()


def peek(text: Path, start: int = 0, length: int = 2000) -> str:
    """Return `length` characters of text from `start`; a negative start counts from the end."""
    if length < 0:
        raise ValueError(f"length must not be negative, got {length}")
    text = text_of(text, "peek")
    if start < 0:
        start = max(0, len(text) + start)
    return text[start : start + length]


def regex_extract(text: Path, pattern: str, flags: int = 0) -> list[Any]:
    """Return every match as re.findall does: strings, or tuples if the pattern has several groups."""
    if not isinstance(text, str):
        text = text_of(text, "regex_extract")
    elif files.is_path(text) and os.path.isfile(text):  # The date in a name is a fair thing to want.
        note("regex_extract searched a file's name; for what is in the file, pass read_file(path)")
    return re.findall(pattern, plain(text), flags)


def add_buffer(name: str, value: Any) -> None:
    """Append a value to the named list, which lasts across cells."""
    _buffers.setdefault(name, []).append(value)


def get_buffer(name: str) -> list[Any]:
    """Return the values added under this name, in order; [] if there are none."""
    return list(_buffers.get(name, ()))


def clear_buffer(name: str | None = None) -> None:
    """Empty the named buffer, or all of them."""
    if name is None:
        _buffers.clear()
    else:
        _buffers.pop(name, None)
