"""Reading questions with their answers from JSON lines or CSV. Whatever is wrong with a row is found here."""

import csv
import io
import json
import logging
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fleet_rlm.errors import ConfigurationError, WorkspaceError
from fleet_rlm.runtime.evaluation.matching import without_signs
from fleet_rlm.runtime.output_type import parse_output
from fleet_rlm.workspace.inputs import refuse_unreadable

logger = logging.getLogger(__name__)

_NEEDED = ("question", "paths", "answer")
_COLUMNS = {name: name for name in (*_NEEDED, "id", "output")} | dict.fromkeys(["path", "file", "files"], "paths")
_UNDECODED = re.compile("[\0\udc80-\udcff]")
# How spreadsheets spoil numbers: a decimal comma, marks between thousands, and digits lost to an exponent.
_SPOILT = re.compile(r"-?(?:[\d.]+,(?:\d\d?|\d{4,})|0,\d+|\d{1,3}(?:[\s'\u2019]\d{3})+(?:[.,]\d+)?|[\d.,]+E\+\d+)")
_MARKS_THOUSANDS_OR_NOT = re.compile(r"-?[1-9]\d{0,2}(?:[.,]\d{3})+")
_csv_limit = threading.Lock()

Row = tuple[str, dict[str, Any]]
"""Where it is, in words, and its fields."""


@dataclass(frozen=True)
class Question:
    """One checked row. Its `paths` are absolute."""

    id: str
    question: str
    paths: list[str]
    answer: Any
    output: str | None = None


@dataclass
class Dataset:
    """The questions of an evaluation."""

    name: str
    questions: list[Question] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """What was left out, and why."""

    def skip(self, why: str) -> None:
        """Warn that something was left out, and keep the reason for the report."""
        logger.warning("%s", why)
        self.skipped.append(why)

    def extend(self, rows: Iterable[Row], folder: Path) -> None:
        """Check and add these rows, whose paths are relative to `folder`."""
        places: dict[str, str] = {}
        for place, fields in rows:
            with _at(self.name, place):
                question = _question(fields, folder, str(len(self.questions) + 1))
                if places.setdefault(question.id, place) != place:
                    raise ValueError(f"its id {question.id!r} is also that of {places[question.id]}.")
            self.questions.append(question)
        if not self.questions:
            raise ConfigurationError(f"{self.name} has no questions.")


def read_dataset(path: Path, encoding: str = "utf-8-sig") -> Dataset:
    """Read JSON lines or CSV. An error names the row that is wrong."""
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"):
        raise ConfigurationError(f"{path.name} is a workbook. Save the sheet as CSV.")
    try:
        text = path.read_text(encoding, errors="surrogateescape")  # So that an error can name the row.
    except (LookupError, UnicodeError) as error:
        raise ConfigurationError(f"{path.name} cannot be read as {encoding}: {error}.") from None
    dataset = Dataset(path.name)
    is_json = "json" in path.suffix.lower() or text.lstrip().startswith("{")
    with _cells_as_long_as(len(text)):
        dataset.extend(_json_rows(dataset, text) if is_json else _csv_rows(path.name, text), path.parent)
    return dataset


@contextmanager
def _cells_as_long_as(characters: int) -> Iterator[None]:
    """`csv` has one limit for the whole process."""
    with _csv_limit:
        before = csv.field_size_limit(max(characters, csv.field_size_limit()))
        try:
            yield
        finally:
            csv.field_size_limit(before)


@contextmanager
def _at(name: str, place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, WorkspaceError) as error:
        raise ConfigurationError(f"{name}, {place}: {error}") from None


def _json_rows(dataset: Dataset, text: str) -> Iterator[Row]:
    lines = [(f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    for place, line in lines:
        with _at(dataset.name, place):
            try:
                fields = json.loads(line.strip(), parse_constant=lambda _: None)  # NaN is an empty cell.
            except json.JSONDecodeError as error:
                is_closed = line.rstrip().endswith("}") and line.count("{") == line.count("}")
                if place == lines[-1][0] != lines[0][0] and not is_closed and error.msg != "Extra data":
                    dataset.skip(f"{dataset.name}, {place}: this last line is torn, and was left out.")
                    return
                _refuse_undecoded(line)
                advice = " Put each question on a line of its own." * (line.strip() == "{" or line[0] == "[")
                raise ValueError(f"it is not one JSON object ({error.msg}, column {error.colno}).{advice}") from None
            _refuse_undecoded(line)
            if not isinstance(fields, dict):
                raise ValueError("it is not one JSON object. Put each question on a line of its own.")
            fields = dict(zip(_names(fields), fields.values(), strict=True))
        yield place, fields


def _csv_rows(name: str, text: str) -> Iterator[Row]:
    delimiter, header_row = _find_header(name, text)
    rows, number = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 0
    try:
        for number, cells in enumerate(rows, 1):
            with _at(name, f"row {number}"):
                _refuse_undecoded("".join(cells))
                if number == header_row:
                    header = _names(cells)
                    width = max(column for column, cell in enumerate(cells, 1) if cell.strip())
                if number <= header_row or not "".join(cells).strip():
                    continue
                if "".join(cells[width:]).strip():
                    raise ValueError(f"it has more cells than the header. Put text with {delimiter!r} in quotes.")
                fields = dict(zip(header, map(str.strip, cells), strict=False))
                answer = without_signs(fields.get("answer", ""))
                if _SPOILT.fullmatch(answer) or (delimiter != "," and _MARKS_THOUSANDS_OR_NOT.fullmatch(answer)):
                    raise ValueError(f"the answer {answer!r} is ambiguous. Write it as 1234 or 1.2340, or as [1, 234].")
            yield f"row {number}", fields
    except csv.Error as error:
        raise ConfigurationError(f"{name}, row {number + 1}: its quotes do not pair up ({error}).") from None


def _find_header(name: str, text: str) -> tuple[str, int]:
    """The delimiter, and the number of the header's row. A title may come before it."""
    for delimiter in ",;\t|":
        with suppress(csv.Error):
            for number, cells in enumerate(
                csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
            ):
                if {_COLUMNS.get(cell.strip().casefold()) for cell in cells}.issuperset(_NEEDED):
                    return delimiter, number
    with _at(name, "row 1"):
        _refuse_undecoded(first := text.partition("\n")[0])
        raise ValueError(f"a header must name the columns question, paths and answer. It reads {first[:100]!r}.")


def _refuse_undecoded(text: str) -> None:
    if _UNDECODED.search(text):
        fault = "it is not UTF-8" + ", or has a stray NUL" * ("\0" in text)
        raise ValueError(f"{fault}. Save the file as UTF-8, or give its encoding: --encoding utf-16, or cp1252.")


def _names(columns: Iterable[str]) -> list[str]:
    names = [_COLUMNS.get(column.strip().casefold(), "") for column in columns]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{twice[0]} is given twice.")
    return names


def _question(fields: dict[str, Any], folder: Path, default_id: str) -> Question:
    given = {name: value.strip() if isinstance(value, str) else value for name, value in fields.items()}
    given = {name: value for name, value in given.items() if value not in (None, "")}
    if missing := [name for name in _NEEDED if name not in given]:
        raise ValueError(f"it has no {' and no '.join(missing)}.")
    names = re.split(r"\s*[\n|]\s*", given["paths"]) if isinstance(given["paths"], str) else given["paths"]
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        raise ValueError("paths must be a file or folder, or a list of them.")
    if not isinstance(given["question"], str) or not isinstance(given.get("output", ""), str):
        raise ValueError("question and output must be text.")
    paths = [str(folder.absolute() / Path(name.replace("\\", "/")).expanduser()) for name in names]
    refuse_unreadable(paths)
    if "output" in given:
        parse_output(given["output"])
    return Question(str(given.get("id", default_id)), given["question"], paths, given["answer"], given.get("output"))
