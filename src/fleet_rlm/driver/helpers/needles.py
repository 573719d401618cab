"""Plain text that a line must hold to match a regex. Bytes are searched for it far faster than `re` tries each line."""

from __future__ import annotations

import re
import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

FOLDS = {"i": "\u0130\u0131", "k": "\u212a", "s": "\u017f"}
"""All that is not ASCII and that a case-blind `re` takes for an ASCII letter."""
_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")
_MOST_NEEDLES = 64
_BYTES_PER_RARE_FIND = 512  # With more finds than this allows, it is faster to try every line.
_FEW_FINDS = 16


class Needles:
    """Every line that matches holds one of `texts`, unless there are none. If `blind`, they are in lower case."""

    def __init__(self, regex: re.Pattern[str]) -> None:
        self.blind = bool(regex.flags & re.IGNORECASE or re.search(r"\(\?[a-zA-Z]*i", regex.pattern))
        self._choices = self._required(_parser.parse(regex.pattern, regex.flags & ~re.DEBUG))
        self.texts = self._choices[0] if self._choices else []

    def prefer_rarest(self, sample: bytes) -> None:
        """Of `INFO.*disk`, "disk"."""
        if len(self._choices) > 1:
            sample = sample.lower() if self.blind else sample
            self.texts = min(self._choices, key=lambda texts: sum(map(sample.count, texts)))

    def places(self, block: bytes) -> list[int] | None:
        """Where they are in the block, in no order. None if every line is to be tried."""
        texts = self.texts
        if not texts:
            return None
        if self.blind:
            block = block.lower()
            if not block.isascii():
                texts = texts + [fold for fold in map(str.encode, "".join(FOLDS.values())) if fold[0] in block]
        found: list[int] = []
        most = _FEW_FINDS + len(block) // _BYTES_PER_RARE_FIND
        for text in texts:
            at = -1
            while (at := block.find(text, at + 1)) >= 0:
                found.append(at)
                if len(found) > most:
                    return None
        return found

    def _required(self, items: Iterable[tuple[Any, Any]]) -> list[list[bytes]]:
        """Lists, of each of which a match needs one text. Those with the longest texts come first."""
        choices = [texts for texts in self._parts(items) if all(texts) and len(texts) <= _MOST_NEEDLES]
        return sorted(choices, key=lambda texts: (-min(map(len, texts)), len(texts)))

    def _parts(self, items: Iterable[tuple[Any, Any]]) -> Iterator[list[bytes]]:
        run = b""
        for kind, value in items:
            if kind.name == "LITERAL" and (character := self._as_bytes(chr(value))):
                run += character
                continue
            yield [run]
            run = b""
            if kind.name in ("SUBPATTERN", "ASSERT") or (kind.name.endswith("_REPEAT") and value[0]):
                yield from self._parts(value[-1])
            elif kind.name == "BRANCH" and all(branches := [self._required(branch) for branch in value[1]]):
                yield [text for choices in branches for text in choices[0]]
        yield [run]

    def _as_bytes(self, character: str) -> bytes:
        """Empty if other bytes can match it too, or if it is never inside a line."""
        if character in "\r\n\ufffd" or (self.blind and not character.isascii() and _has_case(character)):
            return b""
        return (character.lower() if self.blind else character).encode(errors="ignore")


def _has_case(character: str) -> bool:
    return not character == character.lower() == character.upper()
