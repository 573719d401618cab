"""Looking into long strings, and collecting what is found."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_buffers: dict[str, list[Any]] = {}


def plain(text: str) -> str:
    """The text without a byte-order mark, and with LF for CRLF."""
    if not isinstance(text, str):
        raise TypeError(f"text must be a str, not {type(text).__name__}. For a file, pass read_file(path).")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def line_pattern(pattern: str, ignore_case: bool, fixed: bool) -> re.Pattern[str]:
    return re.compile(re.escape(pattern) if fixed else pattern, re.IGNORECASE if ignore_case else 0)


def peek(text: str, start: int = 0, length: int = 2000) -> str:
    """Return `length` characters of text from `start`; a negative start counts from the end."""
    if length < 0:
        raise ValueError(f"length must not be negative, got {length}")
    if start < 0:
        start = max(0, len(text) + start)
    return text[start : start + length]


def grep(text: str, pattern: str, *, context: int = 0, ignore_case: bool = False, fixed: bool = False) -> list[str]:
    """Return every line of text that matches the regex, each joined with `context` lines before and after it."""
    if context < 0:
        raise ValueError(f"context must not be negative, got {context}")
    search = line_pattern(pattern, ignore_case, fixed).search
    lines = plain(text).split("\n")  # splitlines() would also break at form feeds, and at U+2028 inside JSON
    if not lines[-1]:
        lines.pop()
    return ["\n".join(lines[max(0, at - context) : at + context + 1]) for at, line in enumerate(lines) if search(line)]


def regex_extract(text: str, pattern: str, flags: int = 0) -> list[Any]:
    """Return every match as re.findall does: strings, or tuples if the pattern has several groups."""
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
