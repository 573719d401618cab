"""The format of an input. Code that was written for one format may run on another, and quietly count nothing."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ValidationError

from fleet_rlm.errors import SandboxError
from fleet_rlm.sandbox.session import DaytonaSandboxSession

_MOST = 0.8
_FEW_SHAPES = 5
_FIELDS = 3
_CALENDAR = re.compile("Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|Mon|Tue|Wed|Thu|Fri|Sat|Sun")


class Survey(BaseModel):
    digest: str
    names: list[str]
    samples: list[tuple[list[str], list[str]]]
    """The first and the last lines of a few files."""
    found: list[str]
    """Those of the words asked for that are anywhere in the input."""

    @classmethod
    def of(cls, session: DaytonaSandboxSession, paths: Sequence[str], words: Sequence[str] = ()) -> Self:
        try:
            return cls.model_validate(session.driver.job("survey", paths=list(paths), words=list(words)))
        except ValidationError:
            raise SandboxError("The sandbox's reply about its files is malformed.") from None

    @property
    def lines(self) -> list[str]:
        return [line for ends in self.samples for end in ends for line in end if line.strip()]


class Layout(BaseModel):
    anchors: list[str]
    """The words that the code names, and that the input had."""
    header: str | None
    """The first line of a table."""
    labels: list[str]
    """The words of every line, such as keys and units, in their order."""
    shapes: list[str]
    """How lines start, if there are only a few ways."""

    @classmethod
    def of(cls, survey: Survey) -> Self:
        header = _header(survey)
        lines = [line for line in survey.lines if line != header]
        counts = Counter(word for line in lines for word in _letters(line))
        labels = [word for word in _letters(lines[0]) if counts[word] == len(lines)] if lines else []
        shapes = Counter(map(_shape, lines))
        regular = sum(count for _, count in shapes.most_common(_FEW_SHAPES)) >= _MOST * len(lines)
        return cls(
            anchors=survey.found, header=header, labels=labels[:50], shapes=list(shapes)[:100] if regular else []
        )

    def change_in(self, survey: Survey) -> str | None:
        """How this input differs from the format, if it does. `survey` has looked for the anchors."""
        if missing := [word for word in self.anchors if word not in survey.found]:
            return f"the code looks for {missing[0]!r}, which this input does not have"
        if self.header and any(head[0] != self.header for head, _ in survey.samples if head):
            return "the table has other columns"
        for end in (end for ends in survey.samples for end in ends):
            lines = [line for line in end if line.strip() and line != self.header]
            if sum(map(self._fits, lines)) < _MOST * len(lines):
                return "its lines have another format"
        return None

    def _fits(self, line: str) -> bool:
        rest = iter(_letters(line))
        return all(label in rest for label in self.labels) and (not self.shapes or _shape(line) in self.shapes)


def _header(survey: Survey) -> str | None:
    """A first line that all files share, with as many delimiters as the next and no field that is a number."""
    heads = [head for head, _ in survey.samples if len(head) > 1]
    if len({head[0] for head in heads}) != 1 or re.search(r"(?<!\w)\d", first := heads[0][0]):
        return None
    return first if any(0 < first.count(mark) <= heads[0][1].count(mark) for mark in ",;\t|") else None


def _letters(line: str) -> list[str]:
    return [word for word in dict.fromkeys(re.findall(r"[^\W\d_]+", line[:2000])) if not _CALENDAR.fullmatch(word)]


def _shape(line: str) -> str:
    """`2031-05-04 10:00 ERROR disk full` gives `9-9-9 9:9 a`."""
    start = re.split(r"([\s,;|]+)", line[:500].strip(), maxsplit=_FIELDS)[: 2 * _FIELDS - 1]
    return re.sub(r"\s+", " ", re.sub(r"\d+", "9", re.sub(r"[^\W\d][\w-]*", "a", "".join(start))))
