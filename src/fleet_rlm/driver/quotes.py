"""The words that an answer quotes after a citation, and looking for them in a file."""

from __future__ import annotations

import re
from time import monotonic
from unicodedata import normalize

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

_REACH = 3000
_BLOCK_CHARACTERS = 2**20
_QUOTE = re.compile(
    r"""
    (?::\d+)? [`*_"'\u201d\u2019]{0,3} (?:\]\([^()\s]*\))? (?P<outside>[)\]][*_]{0,2})?  # The citation's own end.
    (?:
        :?[ ]?\n\s{0,9} (?:>[ ]?(?P<block>[^\n]+) | ```\w*\n(?P<fenced>.+?)```)
      | (?P<joint>
            ,?[ ](?:which[ ])?(?:says|reads|states|shows|logs|reports|has|contains|with)[:,]?[ ]
          | [ \t\xa0]{0,3}(?:[-:,|\u2013\u2014\u2192\uff1a]|--|->)?[ \t\xa0]{0,3}[(\[\uff08]?
        )
        [*_]{0,2} (?:(?<![0-9*_])|(?<=[ ][*_])|(?<=[ ]\*\*)|(?=[\u201c\u300c]))
        (?:
            "(?P<straight>(?:\\.|[^"\\\n]|\n(?!\n)|"[^"\n]*")+?)
            (?: (?<![\s=])"(?![A-Za-z0-9]) | (?<==)"(?=[.,;)]*(?!\S)) )
          | [\u201c\u201e\xab\u300c](?P<curly>(?:[^\n]|\n(?!\n))+?)[\u201d\u201c\xbb\u300d](?![A-Za-z0-9])
          | ['\u2018](?P<single>[^\n]+?)['\u2019](?![A-Za-z0-9])
          | (?P<ticks>``?)(?P<code>[^`\n][^\n]*?)(?P=ticks)
        )
    )
    """,
    re.VERBOSE | re.DOTALL,
)
_NEXT_WORD = re.compile(r"[*_]*(?:['\u2019]s)? (?P<word>\w+)")
_GAP = re.compile(r"[\[(]?(?:\.{3,}|\u2026)[\])]?|\\[nrt]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\n", "")
_QUOTATION_MARKS = "\"'`\u2018\u2019\u201c\u201d\u201e\xab\xbb\u300c\u300d"
_PLAIN = str.maketrans("\u2010\u2011", "--", _SPACES + _QUOTATION_MARKS + "\\")


class Quote:
    """Give `read` the cited lines, in pieces of any size. Then `is_found` says whether they hold these words."""

    def __init__(self, words: str, *, is_sure: bool, end: int = 0) -> None:
        """One that is not sure may be the answer's own words, and so counts only if it is found."""
        self.words, self.is_sure, self.end = words, is_sure, end
        # A sentence's last mark is often put inside the quote.
        parts = (_bare(part).replace("\n", "").rstrip(".,;") for part in _GAP.split(words))
        self.missing = list(filter(None, parts))
        self._unread = ""

    @property
    def is_found(self) -> bool:
        return not self.missing

    def read(self, text: str) -> None:
        text = self._unread + _bare(text).replace("\n", "")
        while self.missing and self.missing[0] in text:
            text = text.partition(self.missing.pop(0))[2]
        self._unread = text[-len(self.missing[0]) :] if self.missing else ""


def quote_at(text: str, position: int) -> Quote | None:
    """The quote of the citation that ends here."""
    if not (found := _QUOTE.match(text, position, position + _REACH)):
        return None
    marks = next(name for name in ("block", "fenced", "straight", "curly", "single", "code") if found[name])
    words, joint = found[marks].strip(), (found["joint"] or "").strip()
    if marks in ("straight", "curly") and found[marks][0] in " ,;)" and not joint and text[position] == '"':
        return None  # It is what stands between two citations in quotation marks.
    after = _NEXT_WORD.match(text, found.end())
    goes_on = after and joint not in ("(", "[") and (found["outside"] or after["word"] not in ("and", "but"))
    if marks in ("block", "fenced") or re.search("shows|logs|reports|has|contains|with", joint):
        is_sure = False
    elif marks == "code":  # As in "a.py:3: `retry` gives up", or "a.py:3 (`Client.retry`)".
        is_sure = " " in words and not goes_on and not found["outside"] and joint not in (",", "|")
    else:
        is_sure = not (goes_on and (found["outside"] or joint == ","))
    quote = Quote(words, is_sure=is_sure, end=found.end())
    return quote if quote.missing else None


def lines_with(words: str, file: IO[str], deadline: float) -> Iterator[int]:
    """The lines that hold the longest part of a quote, as far as there is time to look."""
    part, first = max(Quote(words, is_sure=True).missing, key=len), 1
    while monotonic() < deadline and (block := file.read(_BLOCK_CHARACTERS) + file.readline(_BLOCK_CHARACTERS)):
        if part in (block := _bare(block)):
            yield from (number for number, line in enumerate(block.split("\n"), first) if part in line)
        first += block.count("\n")


def _bare(text: str) -> str:
    return normalize("NFC", _COLOUR.sub("", text)).translate(_PLAIN)
