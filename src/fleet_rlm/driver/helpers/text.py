"""Looking into long strings, and collecting what is found."""

from __future__ import annotations

import os
import re
import sys
import time

from . import files
from .patterns import line_pattern, why_no_match

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .files import Path, Paths
    from .patterns import Pattern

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
        _note(f"{helper} was given a file's name, and read the file")
        return files.read_file(given)
    if files.is_paths(given):
        raise TypeError(f"{helper} takes one text or file, not a list of paths. Call it for each file.")
    return given


def _note(message: str) -> None:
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


def grep(
    text: Paths, pattern: Pattern, *, context: int = 0, ignore_case: bool = False, fixed: bool = False
) -> list[str]:
    """Return every line of a text or file that matches the regex, each joined with `context` lines around it."""
    if context < 0:
        raise ValueError(f"context must not be negative, got {context}")
    source: Any = text
    if isinstance(source, (tuple, set)) or hasattr(source, "__next__"):
        source = list(source)
    if isinstance(source, str) and not _names_files(source) and _can_only_be_source(source, pattern):
        source, pattern = pattern, source
    regex = line_pattern(pattern, ignore_case, fixed)

    why = why_no_match(regex, fixed)
    if _names_files(source):
        found = _grep_files(source, regex, context)
    elif isinstance(source, list):
        found = _matching([line for item in source for line in _ended_lines(item) or [""]], regex, context)
    else:
        found = _matching(_ended_lines(source), regex, context)
        if "\n" not in source and files.is_path(pattern):
            why = "it searched its first argument as text; the order is grep(text or path, pattern)"
        elif re.fullmatch(r"[\w./~-]{1,300}\.[A-Za-z]\w{0,4}", source):
            why = "no file has the name that it was given, so it searched the name itself"
    if why and not found:
        _note(f"grep found nothing: {why}")
    return found


def _matching(lines: list[str], regex: re.Pattern[str], context: int) -> list[str]:
    return [
        "\n".join(lines[max(0, at - context) : at + context + 1]) for at, line in enumerate(lines) if regex.search(line)
    ]


def _grep_files(paths: Paths, regex: re.Pattern[str], context: int) -> list[str]:
    """Of more than one file, each line starts with its `path:line:`, as from `grep -rn`."""
    from collections import deque

    if not isinstance(paths, os.PathLike):
        _note("grep was given names of files, and searched the files")
    is_one = isinstance(paths, (str, os.PathLike)) and os.path.isfile(files.as_stored(paths))
    left_out: dict[str, list[str]] = {}
    found: list[list[str]] = []
    for name in files.text_files("*", paths, left_out):
        before: deque[str] = deque(maxlen=context)
        unfinished: deque[tuple[int, list[str]]] = deque()
        for hit in files.matching_lines(name, (lambda line: True) if context else regex.search, left_out):
            shown = hit["text"] if is_one else f"{name}:{hit['line']}:{hit['text']}"
            while unfinished and unfinished[0][0] < hit["line"]:
                unfinished.popleft()
            for _, lines in unfinished:
                lines.append(shown)
            if regex.search(hit["text"]):
                found.append([*before, shown])
                unfinished.append((hit["line"] + context, found[-1]))
            before.append(shown)
    files.report_left_out("grep", left_out)
    return ["\n".join(lines) for lines in found]


def _ended_lines(text: str) -> list[str]:
    lines = split_lines(text)
    return lines if lines[-1] else lines[:-1]


def _names_files(source: object) -> bool:
    is_glob = isinstance(source, str) and re.fullmatch(r"(?:[\w.~-]*/)*[\w.-]*(?:\*\*/)?\*[\w*-]*\.[\w{},]+", source)
    return bool(is_glob) or files.is_path(source) or files.is_paths(source)


def _can_only_be_source(first: str, second: object) -> bool:
    """Whether the pattern came first, as it does in the shell."""
    if "\n" in first:
        return False
    if not isinstance(second, str):
        return _names_files(second)
    if second.startswith("*"):  # No regex does.
        return _names_files(second)
    return not second.startswith("(?") and bool(re.search(r"\n[^\n\]|)?*]*\n", second))


def regex_extract(text: Path, pattern: str, flags: int = 0) -> list[Any]:
    """Return every match as re.findall does: strings, or tuples if the pattern has several groups."""
    if not isinstance(text, str):
        text = text_of(text, "regex_extract")
    elif files.is_path(text) and os.path.isfile(text):  # The date in a name is a fair thing to want.
        _note("regex_extract searched a file's name; for what is in the file, pass read_file(path)")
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
