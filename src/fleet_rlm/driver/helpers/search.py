"""Finding the lines that match, in text and in files, from whatever a model passes that knows `grep` and `rg`."""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from contextlib import closing
from itertools import islice

from . import files
from .hits import Hit, Hits, Passage
from .text import note, split_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .files import Paths
    from .globs import LeftOut
    from .scan import Scan

    Pattern = str | re.Pattern[str] | Sequence[str]

_POSIX_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\s",
    "upper": "A-Z",
    "word": r"\w",
    "xdigit": "0-9a-fA-F",
}


def search_files(
    pattern: Pattern,
    path: Paths = ".",
    *,
    glob: Paths = "*",
    ignore_case: bool = False,
    fixed: bool = False,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Return {path, line, text} for every line that matches the regex, in a file, a folder, or a list of them."""
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be positive or None, got {limit}")
    paths = files.as_names(path)
    pattern_is_path = files.is_path(pattern) or files.is_paths(pattern)
    if paths and pattern_is_path and not files.is_path(paths[0]) and not files.is_glob(paths[0]):
        raise FileNotFoundError(f"There is no {paths[0]!r:.200}. The order is search_files(pattern, path).")
    found = hits(line_pattern(pattern, ignore_case, fixed), paths, glob, 0, limit and limit + 1, fixed=fixed)
    if limit and len(found) > limit:
        more = found.pop()
        print(f"[search_files stopped at limit={limit}; next is {more['path']}:{more['line']}]", file=sys.stderr)
    return found


def hits(
    regex: re.Pattern[str], paths: Paths, glob: Paths, start: int, stop: int | None, *, fixed: bool = False
) -> list[dict[str, Any]]:
    """A slice of what `search_files` finds. Nothing is read past its end."""
    with files.noting_left_out("search_files") as left_out, _scan(regex, glob, paths, 0, left_out) as scan:
        every = (
            Hit(path=name, line=number, text=line)
            for name, candidates in scan
            for number, line in candidates
            if regex.search(line)
        )
        found = Hits(islice(every, start, stop))
        if not found and (why := _why_no_match(regex, fixed)):
            print(f"[search_files found nothing: {why}]", file=sys.stderr)
    return found


def _scan(regex: re.Pattern[str], glob: Paths, path: Paths, context: int, left_out: LeftOut) -> closing[Scan]:
    from .scan import Scan

    names = list(dict.fromkeys(map(files.as_text, files.matching_files(glob, path, left_out))))
    return closing(Scan(regex, names, context, left_out))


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

    why = _why_no_match(regex, fixed)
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
        note(f"grep found nothing: {why}")
    return found


def _matching(lines: list[str], regex: re.Pattern[str], context: int) -> list[str]:
    return [
        "\n".join(lines[max(0, at - context) : at + context + 1]) for at, line in enumerate(lines) if regex.search(line)
    ]


def _grep_files(paths: Paths, regex: re.Pattern[str], context: int) -> list[str]:
    """Of more than one file, each line starts with its `path:line:`, as from `grep -rn`."""
    if not isinstance(paths, os.PathLike):
        note("grep was given names of files, and searched the files")
    is_one = isinstance(paths, (str, os.PathLike)) and os.path.isfile(files.as_stored(paths))
    found: list[tuple[list[str], tuple[str, int, int]]] = []
    with files.noting_left_out("grep") as left_out, _scan(regex, "*", paths, context, left_out) as scan:
        for name, candidates in scan:
            before: deque[str] = deque(maxlen=context)
            unfinished: deque[tuple[int, list[str]]] = deque()
            for number, line in candidates:
                shown = line if is_one else f"{name}:{number}:{line}"
                while unfinished and unfinished[0][0] < number:
                    unfinished.popleft()
                for _, lines in unfinished:
                    lines.append(shown)
                if regex.search(line):
                    found.append(([*before, shown], (name, number - len(before), number)))
                    unfinished.append((number + context, found[-1][0]))
                before.append(shown)
    passages = Hits(Passage("\n".join(lines)) for lines, _ in found)
    for passage, (_, place) in zip(passages, found, strict=True):
        passage.place, passage.is_named = place, not is_one
    return passages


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


def line_pattern(pattern: Pattern, ignore_case: bool, fixed: bool) -> re.Pattern[str]:
    """A list matches where any of its patterns does."""
    flags = re.IGNORECASE if ignore_case else 0
    if isinstance(pattern, re.Pattern):
        return re.compile(pattern.pattern, pattern.flags | flags)
    choices = [pattern] if isinstance(pattern, str) else pattern
    if not isinstance(choices, (list, tuple, set)) or not choices or not all(isinstance(each, str) for each in choices):
        raise TypeError(f"pattern must be a regex or a list of them, not {pattern!r:.80}")
    return re.compile("|".join(map(re.escape if fixed else _without_posix_classes, choices)), flags)


def _without_posix_classes(pattern: str) -> str:
    def in_set(found: re.Match[str]) -> str:
        return re.sub(r"\[:(\w+):\]", lambda name: _POSIX_CLASSES.get(name[1], name[0]), found[0])

    return re.sub(r"\\.|\[\^?(?:\[:\w+:\]|\\.|[^\]\\])+\]", in_set, pattern) if "[:" in pattern else pattern


def _why_no_match(regex: re.Pattern[str], fixed: bool) -> str | None:
    """For a search that found nothing: what in the pattern may not mean what was meant."""
    outside_sets = re.sub(r"\\\\|\[\^[^\]]*\]", "", regex.pattern)
    if "\n" in outside_sets or r"\n" in outside_sets:
        return "the pattern has a line break, and lines are matched one at a time; regex_extract matches across them"
    if not fixed and re.search(r"\\[|<>]|\\\{\d", outside_sets):
        return r"this is Python's regex, where \| \< \> and \{ are plain characters; write a|b, \b and {2}"
    return None
