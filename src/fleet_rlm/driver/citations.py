"""Finding the `path:line` citations in a text, and reading what they point at. The host uses this too."""

from __future__ import annotations

import os
import re
from bisect import bisect_left, bisect_right
from unicodedata import normalize

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import IO, Any

BINARY_DOCUMENTS = (".pdf", ".docx", ".pptx", ".xlsx", ".xls")
"""They have no lines, so a citation of one means its text copy."""
LINES_AROUND = 3
RANGE_LINES = 40
LINE_CHARACTERS = 1000
_BLOCK_CHARACTERS = 2**20
_PATH_CHARACTERS = 500

_SPAN = r"L?([0-9]{1,12})(?:[-\u2013]L?([0-9]{1,12}))?(?![0-9A-Za-z]|[-.][0-9])"
# In "a.log:3, 5 times" the 5 is no line.
CITED_LINES = re.compile(rf":{_SPAN}(?:,{_SPAN}|(?:, |,? and ){_SPAN}(?![:%]\w|[%/]|\.\w| (?!and )\w))*")
_STARTS = re.compile(r"(?<![\w./\\-])(?=\S)|(?<=[\u2e80-\ud7ff])")  # Chinese and Japanese have no spaces.
_FILE_LIKE = re.compile(r"[^@]*(?:\.[A-Za-z]\w*|\.[A-Za-z]+\.\d+|/[^/]*[A-Za-z][^/]*)")
_HOST = re.compile(r"[\w.-]+\.(?:com|org|net|edu|gov|io|dev|ai|app|co|cloud|uk|de|fr|eu|lan|svc|local\w*|internal)")


def open_text(path: str | os.PathLike[str]) -> IO[str]:
    """As `search_files` does, so that lines have the same numbers."""
    if not os.path.isfile(path):
        raise OSError("It is not a regular file")
    return open(path, encoding="utf-8-sig", errors="replace")


def files_under(folders: Iterable[str]) -> Iterator[str]:
    for top in folders:
        for parent, inner, names in os.walk(top):
            inner[:] = [name for name in inner if name != ".git"]
            yield from (os.path.join(parent, name) for name in names)


def check(
    text: str, paths: Iterable[str], roots: Sequence[str], opener: Callable[[str], IO[str]] = open_text
) -> list[dict[str, Any]]:
    """Each citation once, in order. `paths` are absolute; a name starts at one of `roots`, which end in "/"."""
    text = normalize("NFC", text)
    if not CITED_LINES.search(text):
        return []
    names = _Names(paths, [normalize("NFC", root) for root in roots])
    found: dict[tuple[str, int, int], dict[str, Any]] = {}
    by_file: dict[str, list[dict[str, Any]]] = {}
    for match in CITED_LINES.finditer(text):
        head = text[max(0, match.start() - _PATH_CHARACTERS) : match.start()].rpartition("\n")[2].rstrip("`*")
        if not (cited := names.ending(head)):
            continue
        name, files = cited
        for first, last in re.findall(_SPAN, match[0]):
            line, end = int(first), int(last or first)
            citation: dict[str, Any] = {"path": name, "line": line, "end_line": end, "verified": False}
            if found.setdefault((files[0] if len(files) == 1 else name, line, end), citation) is not citation:
                continue
            if len(files) != 1:
                citation["problem"] = f"{len(files)} files have this name" if files else "There is no such file"
            elif not 0 < line <= end:
                citation["problem"] = "Lines count from 1, and upwards"
            else:
                by_file.setdefault(files[0], []).append(citation)
    for path, citations in by_file.items():
        try:
            with opener(path) as file:
                _fill(citations, file)
        except OSError as error:
            for citation in citations:
                citation["problem"] = error.strerror or str(error)
    return list(found.values())


class _Names:
    def __init__(self, paths: Iterable[str], roots: Sequence[str]) -> None:
        self._roots = roots
        self._stored = {normalize("NFC", path): path for path in paths}
        self._by_last: dict[str, list[str]] = {}
        for path in self._stored:
            self._by_last.setdefault(path.rpartition("/")[2], []).append(path)

    def ending(self, head: str) -> tuple[str, list[str]] | None:
        """The name that `head` ends in, with the files that it may mean. `None` if it is no file's name."""
        if re.search(r"://\S*\Z|(?<![\w./-])\d*\Z", head):  # a URL, a time or a ratio
            return None
        # Only the files can tell where a name with spaces starts, so the longest that is known wins.
        for start in _STARTS.finditer(head):
            name = head[start.start() :].replace("\\", "/").removeprefix("./")
            if name.lower().endswith(BINARY_DOCUMENTS) and (copy := self._find(f"{name}.txt")):
                return copy
            if known := self._find(name):
                return known
        word = re.split(r"[^\w./\\@~+-]", head)[-1]
        return (self._shown(word), []) if _FILE_LIKE.fullmatch(word) and not _HOST.fullmatch(word) else None

    def _find(self, name: str) -> tuple[str, list[str]] | None:
        for root in "", *self._roots:
            if root + name in self._stored:
                return self._shown(name), [self._stored[root + name]]
        paths = [path for path in self._by_last.get(name.rpartition("/")[2], ()) if path.endswith(f"/{name}")]
        if not paths:
            return None
        return self._shown(paths[0]) if len(paths) == 1 else name, [self._stored[path] for path in paths]

    def _shown(self, path: str) -> str:
        return next((path[len(root) :] for root in self._roots if path.startswith(root)), path)


def _fill(citations: list[dict[str, Any]], file: IO[str]) -> None:
    def parts(line: int, end: int) -> dict[str, range]:
        return {
            "before": range(line - LINES_AROUND, line),
            "text": range(line, min(end + 1, line + RANGE_LINES)),
            "after": range(end + 1, end + 1 + LINES_AROUND),
        }

    wanted = [parts(citation["line"], citation["end_line"]) for citation in citations]
    lines, count = _read(file, sorted({number for each in wanted for part in each.values() for number in part}))
    for citation, each in zip(citations, wanted, strict=True):
        if citation["end_line"] > count:
            citation["problem"] = f"The file ends at line {count}" if count else "The file is empty"
            continue
        shown = {name: [lines[number] for number in part if number in lines] for name, part in each.items()}
        more = ["..."] * (citation["end_line"] not in each["text"])
        citation.update(shown, text="\n".join(shown["text"] + more), verified=True)


def _read(file: IO[str], wanted: list[int]) -> tuple[dict[int, str], int]:
    """These lines, and how many were seen on the way. A file, or one line of it, may be larger than memory."""
    lines: dict[int, str] = {}
    first, count = 1, 0
    while first <= wanted[-1] and (block := file.read(_BLOCK_CHARACTERS)):
        if not count and "\0" in block[:1024]:
            raise OSError("The file is binary or UTF-16")
        last = first + block.count("\n")
        count = last - block.endswith("\n")
        if here := wanted[bisect_left(wanted, first) : bisect_right(wanted, count)]:
            pieces = block.split("\n")
            for number in here:
                line = lines.get(number, "") + pieces[number - first]
                lines[number] = line if len(line) <= LINE_CHARACTERS else f"{line[:LINE_CHARACTERS]}..."
        first = last
    return lines, count
