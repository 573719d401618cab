"""The format of an input. Code that was written for one format may run on another, and quietly count nothing."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel

_MOST = 0.8
_FEW_SHAPES = 5
_FIELDS = 3
CALENDAR = re.compile("Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun")
_TRACE = re.compile(r"\s|Traceback |Caused by|During handling|[\w.$]+(Error|Exception)\b")
_KEY = re.compile(r"""(?<!\w)[^\W\d]\w*(?:["']: ?|=)["\d\[{]""")


class Survey(BaseModel):
    """What the sandbox reports of an input."""

    digest: str
    names: list[str]
    samples: list[list[list[str]]]
    """The first, middle and last lines of a few files."""
    inputs: int = 1
    marks: list[str] = []
    """`CRLF`, `BOM` and `compression or another encoding`, if a sample has them."""
    found: list[str]
    """Those of the words asked for that are anywhere in the input."""

    @property
    def lines(self) -> list[str]:
        """All sampled lines that are not blank."""
        return [line for ends in self.samples for end in ends for line in end if line.strip()]


class Layout(BaseModel):
    """What a skill's code may rely on in its input."""

    anchors: list[str]
    """The words that the code names, and that the input had."""
    header: str | None
    """The first line of a table."""
    labels: list[str]
    """The words of every line, such as keys and units, in their order."""
    shapes: list[str]
    """How lines start, if there are only a few ways."""

    marks: list[str] = []
    inputs: int | None = None
    """How many there were, if the code takes one by its position."""
    siblings: dict[str, int] = {}
    """For the ending of each file that the code names, how many files had it."""

    @classmethod
    def of(cls, survey: Survey, code: str = "") -> Self:
        """The format of this input, as far as this code depends on it."""
        header = _header(survey)
        lines = _records(survey.lines, header)
        named = set(re.findall(r"[\w.-]+", code)).intersection(survey.names)
        counts = Counter(word for line in lines for word in _letters(line))
        labels = [word for word in _letters(lines[0]) if counts[word] == len(lines)] if lines else []
        shapes = Counter(map(_shape, lines))
        regular = sum(count for _, count in shapes.most_common(_FEW_SHAPES)) >= _MOST * len(lines)
        return cls(
            anchors=survey.found,
            header=header,
            labels=labels[:100],
            shapes=list(shapes)[:100] if regular else [],
            marks=survey.marks,
            inputs=survey.inputs if "files[" in code else None,
            siblings=_siblings(survey, (os.path.splitext(name)[1] for name in named)),
        )

    def change_in(self, survey: Survey) -> str | None:
        """How this input differs from the format, if it does. `survey` has looked for the anchors."""
        if missing := [word for word in self.anchors if word not in survey.found]:
            return f"the code looks for {missing[0]!r}, which this input does not have"
        if self.inputs not in (None, survey.inputs) or self.siblings != _siblings(survey, self.siblings):
            return "the code picks its files, and there is another number of them"
        if marks := set(survey.marks).difference(self.marks):
            return f"this input has {min(marks)}"
        if self.header and any(head[0] != self.header for head, *_ in survey.samples if head):
            return "the table has other columns"
        for end in (end for ends in survey.samples for end in ends):
            lines = _records(end, self.header)
            if sum(map(self._fits, lines)) < _MOST * len(lines):
                return "its lines have another format"
        return None

    def _fits(self, line: str) -> bool:
        rest = iter(_letters(line))
        return all(label in rest for label in self.labels) and (not self.shapes or _shape(line) in self.shapes)


def _header(survey: Survey) -> str | None:
    """A first line that all files share, with as many delimiters as the next and no field that is a number."""
    heads = [head for head, *_ in survey.samples if len(head) > 1]
    if len({head[0] for head in heads}) != 1 or re.search(r"(?<!\w)\d", first := heads[0][0]):
        return None
    return first if any(0 < first.count(mark) <= heads[0][1].count(mark) for mark in ",;\t|") else None


def _siblings(survey: Survey, endings: Iterable[str]) -> dict[str, int]:
    return {ending: sum(ending in name for name in survey.names) for ending in endings}


def _records(lines: Iterable[str], header: str | None) -> list[str]:
    """A stack trace, or any indented line, belongs to the record before it."""
    return [line for line in lines if line and line != header and not _TRACE.match(line)]


def _letters(line: str) -> list[str]:
    """Each word, that word with its field's number, and each key with the kind of its value."""
    found = []
    for at, field in enumerate(line[:2000].split()):
        for word in re.findall(r"[^\W\d_]+", field):
            if not CALENDAR.fullmatch(word):
                found += [word, f"{word}@{at}"]
    return list(dict.fromkeys(found + [re.sub(r"\d$", "9", key) for key in _KEY.findall(line[:2000])]))


def _shape(line: str) -> str:
    """`2031-05-04 10:00 ERROR disk full` gives `9-9-9 9:9 A`."""
    start = re.split(r"([\s,;|]+)", line[:500].strip(), maxsplit=_FIELDS)[: 2 * _FIELDS - 1]
    lettered = re.sub(r"[^\W\d][\w-]*", lambda word: "A" if word[0].isupper() else "a", "".join(start))
    return re.sub(r"\s+", " ", re.sub(r"\d+", "9", lettered))
