"""The regex of a search by lines, from whatever a model passes that knows `grep` and `rg`."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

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


def why_no_match(regex: re.Pattern[str], fixed: bool) -> str | None:
    """For a search that found nothing: what in the pattern may not mean what was meant."""
    outside_sets = re.sub(r"\\\\|\[\^[^\]]*\]", "", regex.pattern)
    if "\n" in outside_sets or r"\n" in outside_sets:
        return "the pattern has a line break, and lines are matched one at a time; regex_extract matches across them"
    if not fixed and re.search(r"\\[|<>]|\\\{\d", outside_sets):
        return r"this is Python's regex, where \| \< \> and \{ are plain characters; write a|b, \b and {2}"
    return None
