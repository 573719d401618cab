"""Making text and data fit to be shown and stored: no secrets, a bounded size, and valid as JSON."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

MASK = "[redacted]"

_SECRET_NAME = r"(?i:api[_-]?key|access[_-]?key|secret[_-]?key|secret|passw(?:or)?d|token|authorization)"
# These take in no space, slash or other character that a shell reads, so their masks cannot hide a part of a command.
_KEYS = (
    r"(?:\b|(?<=\\n))(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abps]-|dtn_|phc_|hf_|AIza)(?=[\w-]{0,200}[A-Z\d])[\w-]{20,}",
    r"\bAKIA[0-9A-Z]{16}\b",
    r"(?<![\w-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}",
    r"(?P<user>://[\w.%+-]{1,200}:)[\w.%+=~-]+(?=@)",
)
_VALUE = r"(?=[\w.+/=-]{0,200}\d)(?=[\w.+/=-]{0,200}[A-Za-z])(?![\w.]{1,200}[(\[])"
_BY_POSITION = (
    r"(?<=PRIVATE KEY-----)(?:(?:\r?\n|\\n)[A-Za-z0-9+/=]++(?=[\r\n\\]|\Z))+",
    rf"(?P<bearer>\b(?:Bearer|Basic) ){_VALUE}[\w.+/=-]{{16,}}",
    rf"(?P<name>{_SECRET_NAME}[\"']?(?:(?:=|: )[\"']?| = [\"'])){_VALUE}[\w+/=-]{{8,}}",
)
_UNFINISHED = re.compile(
    rf"(?:PRIVATE KEY-----[A-Za-z0-9+/=\r\n]*|PRIVATE |Bearer |Basic |{_SECRET_NAME}[\"']?(?:: | = | =| ))\Z"
)
_MIN_SECRET = 8
LONGEST_SECRET = 4000
_MAX_DEPTH = 10
_VISIBLE_ASCII = "".join(map(chr, range(33, 127)))


class Redactor:
    """Knows the usual shapes of keys, the secrets that it is given, and those of the environment."""

    def __init__(self, secrets: Iterable[object] = ()) -> None:
        in_environment = (value for name, value in os.environ.items() if _names_a_secret(name))
        known = {s for s in (*secrets, *in_environment) if isinstance(s, str) and len(s) >= _MIN_SECRET}
        self.secrets = sorted(known, key=len, reverse=True)
        exact = [*map(re.escape, self.secrets), *_KEYS]
        self._exact = re.compile("|".join(exact), re.ASCII)
        self._pattern = re.compile("|".join([*exact, *_BY_POSITION]), re.ASCII)
        self._phrases = [secret for secret in known if not re.fullmatch("[!-~]+", secret)]

    def safe_end(self, text: str, *, by_line: bool) -> int:
        """How much of a text that may go on can be redacted by itself: no secret can lie across this position."""
        floor, end = max(0, len(text) - LONGEST_SECRET), len(text)
        for _ in range(4):  # Each pass takes one word more, as in `Authorization: Bearer `.
            end = text.rfind("\n", 0, end) + 1 if by_line else len(text[:end].rstrip(_VISIBLE_ASCII))
            if opening := _UNFINISHED.search(text, floor, end):
                end = opening.start()
            for phrase in self._phrases:
                starts = range(max(0, end - len(phrase) + 1), end)
                end = next((start for start in starts if phrase.startswith(text[start : start + len(phrase)])), end)
        return end

    def text(self, text: str, limit: int, *, for_approval: bool = False) -> str:
        """Redacted first and then cut, so that no half of a secret is left."""
        unread = max(0, len(text) - limit - LONGEST_SECRET)
        shown = (self._exact if for_approval else self._pattern).sub(_mask, text[: len(text) - unread])
        if unread:
            shown = re.sub(r"(?<!\S)\S{0,200}\Z", "", shown)
        cut = max(0, len(shown) - limit) + unread
        return shown[:limit].encode(errors="replace").decode() + (f" [... {cut:,} characters cut]" if cut else "")

    def data(self, value: object, limit: int, *, for_approval: bool = False) -> Any:
        """JSON data in which each item of a dict or list has about `limit` characters, and the whole twice that."""
        room = 2 * limit

        def walk(value: object, depth: int) -> Any:
            nonlocal room
            room -= 8
            if value is None or (isinstance(value, int) and abs(value) < 2**63):
                return value
            if isinstance(value, float) and math.isfinite(value):
                return value
            if isinstance(value, Mapping) and depth < _MAX_DEPTH:
                fields = {}
                for key, item in islice(value.items(), max(room // 8, 20)):
                    name = self.text(_describe(key), limit if for_approval else 200, for_approval=for_approval)
                    room -= len(name)
                    hidden = isinstance(item, str) and _names_a_secret(name) and not for_approval
                    fields[name] = MASK if hidden else walk(item, depth + 1)
                    if room < -limit:
                        break
                return fields if len(fields) == len(value) else fields | {"...": f"{len(value) - len(fields):,} more"}
            if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
                items: list[Any] = []
                while len(items) < len(value) and room > 0:
                    items.append(walk(value[len(items)], depth + 1))
                return items if len(items) == len(value) else [*items, f"[... {len(value) - len(items):,} more]"]
            text = self.text(_describe(value), min(limit, max(room, 100)), for_approval=for_approval)
            room -= len(text)
            return text

        return walk(value, 0)


def _names_a_secret(name: str) -> bool:
    return bool(re.search(rf"{_SECRET_NAME}\Z", name))


def _mask(match: re.Match[str]) -> str:
    return (match[match.lastgroup] if match.lastgroup else "") + MASK


def _describe(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        return f"[{len(value):,} bytes]"
    try:
        return str(value)
    except (ValueError, RecursionError):  # an integer of thousands of digits, or a very deep list
        return f"[{type(value).__name__}]"
