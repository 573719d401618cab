"""Whether an answer says what was expected."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

from fleet_rlm.driver.citations import CITED_LINES, quote_after

# Digits that are part of a name, such as u17, job-17, 17f3 or 1.2.3, are no number.
_NUMBER = re.compile(
    r"(?<![\w.])(?<![^\W\d]-)-?(?>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d{1,3})?)(?![a-z.]+\d)",
    re.ASCII | re.IGNORECASE,
)
_FILE = r"[\w./\\-]{1,500}\.[A-Za-z]\w*(?:\.\d+)?"
_LEAD_IN = r"(?:\b(?:see|sources?|citations?|at|in|from|and):?\s+)?[`*]{0,3}"
_LINE_IN_WORDS = re.compile(r"\b(?:(?:on|at|see) )?lines? \d+(?:(?:-|\u2013| to | and )\d+)*\b(?![.,]\d)", re.I)
_ASKS_FOR_A_LINE = re.compile(r"\b(?:which|what) line|line number", re.I)
_SCALES = {"k": 3, "M": 6, " thousand": 3, " million": 6, " billion": 9}
_SCALED = re.compile(rf"(?<=\d)(?:{'|'.join(_SCALES)})\b")
_SIGNS = re.compile(r"[$€£¥]\s?(?=[\d.-])|(?<=\d)\s?[%$€£¥]")
_PUNCTUATION = ".,;:!?\"'`*()[]\u2018\u2019\u201c\u201d"


def matches(answer: Any, expected: Any, *, tolerance: float = 0, question: str = "", cited: Sequence[str] = ()) -> bool:
    """`question` has numbers that an answer may repeat, and `cited` the names of the files that it cites."""

    def same(got: Any, wanted: Any) -> bool:
        got, wanted = _as_data(got), _as_data(wanted)
        if isinstance(wanted, dict):
            return isinstance(got, dict) and all(key in got and same(got[key], wanted[key]) for key in wanted)
        if isinstance(got, dict):
            return len(got) == 1 and same(next(iter(got.values())), wanted)
        if isinstance(wanted, list):
            return isinstance(got, list) and len(got) == len(wanted) and all(map(same, got, wanted))
        got, wanted = _as_text(got), _as_text(wanted)
        # The answer itself may be what is quoted.
        return any(says(got, without_citations(got, cited, keep_quotes=keep), wanted) for keep in _readings(got, cited))

    def says(got: str, bare: str, wanted: str) -> bool:
        bare = bare if _ASKS_FOR_A_LINE.search(question) else _LINE_IN_WORDS.sub("", bare)
        if not _NUMBER.fullmatch(amount := without_signs(wanted)) or re.match(r"0\d", amount):  # 007 is a code.
            return _words(wanted) in (_words(got), _words(bare))
        (number,), asked = _numbers(amount), _numbers(question)
        given = _numbers(bare) - (set() if number in asked else asked)
        return len(given) == 1 and abs(given.pop() - number) <= abs(number) * Decimal(str(tolerance))

    return same(answer, expected)


def without_signs(text: str) -> str:
    """A spreadsheet saves a cell as it shows it, with its currency or percent sign."""
    return _SIGNS.sub("", text)


def _readings(text: str, cited: Sequence[str]) -> list[bool]:
    """Whether quotes count as a part of the answer: only where it has no figure of its own."""
    return [False] if _numbers(_LINE_IN_WORDS.sub("", without_citations(text, cited))) else [False, True]


def without_citations(text: str, paths: Sequence[str], *, keep_quotes: bool = False) -> str:
    """A name with a space or no extension is known for a file's only if it is among `paths`."""
    names = [re.escape(name) for path in paths for name in (path, path.rpartition("/")[2]) if name]
    lines = rf"{CITED_LINES.pattern}(?::\d+)?"
    citation = re.compile(rf"(?i)(?<!\w){_LEAD_IN}(?:[\w./~-]{{0,500}}/)?(?:{'|'.join([*names, _FILE])})[`*]*{lines}")
    bare, end = "", 0
    while found := citation.search(text, end):
        bare += text[end : found.start()]
        quote = None if keep_quotes else quote_after(found)
        end = quote.end if quote else found.end()
        taken = text[found.end() : end]
        bare += ")" * (taken.count(")") - taken.count("(")) + "(" * (taken.count("(") - taken.count(")"))
        end = len(text) - len(text[end:].lstrip("`*"))
    bare += text[end:]
    return bare if bare == text else re.sub(r" ?[(\[][ ,;]*[)\]]", "", bare)


def _as_data(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _as_text(value: Any) -> str:
    return normalize("NFC", str(value)).replace("\u2212", "-").strip()


def _numbers(text: str) -> set[Decimal]:
    text = _SCALED.sub(lambda scale: f"e{_SCALES[scale[0]]}", re.sub("-[$€£¥]", "-", text))
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)}


def _words(text: str) -> list[str]:
    return [bare for word in text.casefold().split() if (bare := word.strip(_PUNCTUATION))] or text.split()
