"""Finding the `path:line` citations in a text, and reading what they point at. The host uses this too."""

from __future__ import annotations

import os
import re
from bisect import bisect_left, bisect_right
from collections import deque
from contextlib import suppress
from time import monotonic
from unicodedata import normalize
from urllib.parse import unquote

from .helpers.copies import BINARY_DOCUMENTS, UNPACKED, text_copy
from .helpers.lines import open_lines
from .quotes import Quote, lines_with, quote_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
    from typing import IO, Any

LINES_AROUND = 3
RANGE_LINES = 40
LINE_CHARACTERS = 1000
_BLOCK_CHARACTERS = 2**20
_PATH_CHARACTERS = 500

_NUMBER = r"L?[0-9]{1,12}"
_ENDED = r"(?![0-9A-Za-z]|[-.][0-9])"
# In "a.log:3, 5 times" the 5 is no line.
_NO_COUNT = r"(?![:%]\w|[%/]|\.\w| (?!and |or )\w)"
_DASH = r"(?:[-\u2010-\u2013\u2212]|\.\.\.?)"
_LOOSE_DASH = r"(?: ?[-\u2010-\u2014\u2212~] ?| to | through )"
_AND = r"(?:[,;] |,? (?:and|or|&) |\u3001)"
_RANGE = rf"{_NUMBER}(?:C[0-9]+)?(?:{_DASH}{_NUMBER}(?:C[0-9]+)?|{_LOOSE_DASH}{_NUMBER}{_ENDED}{_NO_COUNT})?{_ENDED}"
_LIST = rf"{_RANGE}(?:,{_RANGE}|`?{_AND}`?:{_RANGE}|{_AND}{_RANGE}{_NO_COUNT})*"
# After "lines", every number of a list is one, up to that which follows "and".
_SURE_RANGE = rf"{_NUMBER}(?:(?:{_DASH}|{_LOOSE_DASH}){_NUMBER})?{_ENDED}(?![:%]\d)"
_SURE_LIST = rf"{_SURE_RANGE}(?:(?:,|[,;] |\u3001){_SURE_RANGE})*(?:,? (?:and|or|&) {_SURE_RANGE}(?:,{_SURE_RANGE})*)*"
_WORDED = (
    rf"\b(?:[Ll]ines:? [*`]*(?P<many>{_SURE_LIST}(?:{_AND}{_SURE_RANGE}{_NO_COUNT})*)"
    rf"|[Ll]ine:? [*`#]*(?P<one>{_LIST}))"
)
_COLON = r"[:\uff1a](?:\*\*|`|\[(?=[0-9L, \u2013-]+\]))?"
_MARK = rf"(?:{_COLON}|(?:#|[,:]? \(?)(?=L[0-9]))"
CITED_LINES = re.compile(_MARK + _LIST)
_MENTION = re.compile(rf"{_MARK}(?P<marked>{_LIST})|{_WORDED}")
_NAME_FOLLOWS = re.compile(r"[*`)]* (?:of|in|from) (?:the )?(?:file )?[`*\"'\u201c\[]*|\]\(<?")
_NAME = re.compile(r"[\w./\\-]*\w")
_ONLY_A_CITATION = re.compile(rf"\S*[./]\S*?{CITED_LINES.pattern}(?::? [\"\u201c].*)?")
_NAME_CAME = re.compile(r"(?:[,:][*`]*| [-\u2013\u2014])? ?[(\[]?(?:\b(?:at|on|in|see) )?[*_]*\Z")
_STARTS = re.compile(r"(?<![\w./\\-])(?=\S)|(?<=[\u2e80-\ud7ff])")  # Chinese and Japanese have no spaces.
_FILE_LIKE = re.compile(r"[^@]*(?:\.[A-Za-z]\w*|\.[A-Za-z]+\.\d+|/[^/]*[A-Za-z][^/]*)")
_HOST = re.compile(r"[\w.-]+\.(?:com|org|net|edu|gov|io|dev|ai|app|co|cloud|uk|de|fr|eu|lan|svc|local\w*|internal)")


def open_text(path: str | os.PathLike[str], encoding: str | None = None) -> IO[str]:
    """As `search_files` does, so that lines have the same numbers."""
    if not os.path.isfile(path):
        raise OSError("It is not a regular file")
    return open_lines(path, encoding=encoding)


def check(
    text: str,
    paths: Iterable[str],
    roots: Sequence[str],
    opener: Callable[[str], IO[str]] = open_text,
    *,
    origins: Mapping[str, str] | None = None,
    search_seconds: float = 0,
) -> list[dict[str, Any]]:
    """Each citation once, in order. `paths` are absolute; a name starts at one of `roots`, which end in "/".

    `origins` has the user's own path for some files and folders. `search_seconds` is for finding misplaced quotes.
    """
    text = normalize("NFC", text)
    if not _MENTION.search(text):
        return []
    names = _Names(paths, [normalize("NFC", root) for root in roots], origins or {})
    found: dict[tuple[str, int, int], dict[str, Any]] = {}
    by_file: dict[str, list[dict[str, Any]]] = {}
    quoted: list[list[tuple[dict[str, Any], Quote]]] = []
    for mention, (name, files), quote in _with_files(text, names):
        quoted.append([])
        for line, end in _spans(mention).values():
            citation: dict[str, Any] = {"path": name, "line": line, "end_line": end, "verified": False}
            known = found.setdefault((files[0] if len(files) == 1 else name, line, end), citation)
            if quote:
                quoted[-1].append((known, own := Quote(quote.words, is_sure=quote.is_sure)))
                known.setdefault("quotes", []).append(own)
            if known is not citation:
                continue
            if len(files) == 1:
                citation["file"] = files[0]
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
                if not citation["verified"]:  # A truncated file fails as it closes, after its sound lines were read.
                    citation["problem"] = error.strerror or str(error)
    for listed in filter(None, quoted):
        _judge(listed)
    deadline = monotonic() + search_seconds
    for citation in found.values():
        citation.pop("quotes", None)
        if citation.get("quote_found") is False and (places := _whereabouts(citation, names, opener, deadline)):
            citation["problem"] += f". The words are at {', '.join(places)}"
    return list(found.values())


def mentions(
    text: str, paths: Iterable[str], roots: Sequence[str], origins: Mapping[str, str], check_time: Callable[[], object]
) -> Iterator[tuple[int, int, tuple[str, list[str]], tuple[int, int]]]:
    """Where `check` finds each citation in a text in NFC: start, end, the name with its files, and the lines.

    The first of a list takes in the name before it, or the word "lines". `check_time` may raise to end the search.
    """
    names, done = _Names(paths, roots, origins), 0
    for mention, cited, _ in _with_files(text, names, check_time):
        start = names.start_before(text, mention.start(), done) if mention["marked"] else mention.start()
        for index, ((first, done), lines) in enumerate(_spans(mention).items()):
            check_time()
            yield first if index else start, done, cited, lines


def _judge(listed: list[tuple[dict[str, Any], Quote]]) -> None:
    """The quote of "a.log:3,7" may be in either line. Of two quotes from one place, a wrong one is what is shown."""
    holding = [(citation, quote) for citation, quote in listed if quote.is_found and citation["verified"]]
    for citation, quote in holding:
        if "quote" not in citation:
            citation.update(quote=quote.words, quote_found=True)
    citation, quote = listed[-1]
    if not holding and quote.is_sure:
        citation.update(quote=quote.words, quote_found=False)
        citation.setdefault("problem", "The quoted words are not there")


def _whereabouts(
    citation: dict[str, Any], names: _Names, opener: Callable[[str], IO[str]], deadline: float
) -> list[str]:
    """The nearest lines with its quote: in the cited file, or else in the first other one that has it."""
    for path in sorted(names.paths, key=lambda path: path != citation.get("file")):
        if monotonic() >= deadline:
            break
        near: deque[int] = deque(maxlen=3)
        with suppress(OSError), opener(path) as file:
            for number in lines_with(citation["quote"], file, deadline):
                near.append(number)
                if len(near) == near.maxlen and number > citation["line"]:
                    break
        if near:
            return [f"{names.shown(path)}:{number}" for number in near]
    return []


def _with_files(
    text: str, names: _Names, check_time: Callable[[], object] = lambda: None
) -> Iterator[tuple[re.Match[str], tuple[str, list[str]], Quote | None]]:
    """In "a.log, line 3 and line 5" or "line 3 and line 5 of a.log", one name serves both."""
    waiting: list[re.Match[str]] = []
    cited, end, quoted_until = None, 0, 0
    for mention in _MENTION.finditer(text):
        check_time()
        if mention.start() < quoted_until:  # A quoted line may name others, which the answer does not cite.
            continue
        if mention["marked"] or not re.fullmatch(rf"[*`]*{_AND}[*`]*", text[end : mention.start()]):
            waiting, cited = [], None
        waiting.append(mention)
        end = mention.end()
        has_own_source = re.match(r"[*`]* of ", text[end : end + 10])  # "line 5 of the output"
        cited = _cited_file(mention, names) or (None if has_own_source else cited)
        if cited:
            quote = quote_after(mention)
            quoted_until = quote.end if quote and quote.is_sure else 0
            yield from ((each, cited, quote if each is mention else quote_after(each)) for each in waiting)
        if cited or has_own_source:
            waiting = []


def quote_after(mention: re.Match[str]) -> Quote | None:
    """What is quoted after these cited lines. The next citation is no quote, though it may be marked like one."""
    text, end = mention.string, mention.end()
    if (joint := _NAME_FOLLOWS.match(text, end)) and (name := _NAME.match(text, joint.end())):
        end = name.end()
    quote = quote_at(text, end)
    return None if not quote or _ONLY_A_CITATION.fullmatch(quote.words) else quote


def _spans(mention: re.Match[str]) -> dict[tuple[int, int], tuple[int, int]]:
    """The first and last line of each range, by where it stands. What is no digit of a number is blanked with "_"."""
    group = next(filter(mention.group, ("marked", "many", "one")))
    listed = re.sub(r"C\d+", lambda column: "_" * len(column[0]), mention[group])
    numbers = [int(number) for number in re.findall(r"\d+", listed)]
    # "1,204" is two lines where a list may stand, unless that list would go backwards or have a leading zero.
    if mention["one"] or numbers != sorted(numbers) or ",0" in listed:
        grouped = r"\d{1,3}(?:,\d{3}){1,3}" if mention["one"] else r"\d\d?,\d{3}"
        listed = re.sub(rf"(?<![\d,]){grouped}(?!,?\d)", lambda number: number[0].replace(",", "_"), listed)
    spans, offset = {}, mention.start(group)
    for span in re.finditer(rf"L?(\d[\d_]*)(?:(?:{_DASH}|{_LOOSE_DASH})L?(\d[\d_]*))?", listed):
        first, last = (int(number.rstrip("_")) for number in span.groups(span[1]))
        spans[offset + span.start(), offset + span.end()] = first, last
    return spans


def _cited_file(mention: re.Match[str], names: _Names) -> tuple[str, list[str]] | None:
    head = mention.string[max(0, mention.start() - _PATH_CHARACTERS) : mention.start()].rpartition("\n")[2]
    tail = mention.string[mention.end() : mention.end() + _PATH_CHARACTERS].partition("\n")[0]
    if not mention["marked"]:
        if (joint := _NAME_FOLLOWS.match(tail)) and (cited := names.starting(tail[joint.end() :])):
            return cited
        head = _NAME_CAME.sub("", head, count=1)
    if link := re.search(r"\]\(<?([^()<>]*)>?\)\Z", head):
        head = head[: link.start()] if "://" in link[1] else link[1]
    if tail.startswith("_") or head.endswith("_"):  # Markdown's other way to stress
        head = re.sub(r"(?<!\S)_{1,2}(?=\S+\Z)|_+\Z", "", head)
    return names.ending(re.sub(r"\bfile://", "", head).rstrip("`*\"'\u201d\u2019]>"))


class _Names:
    def __init__(self, paths: Iterable[str], roots: Sequence[str], origins: Mapping[str, str]) -> None:
        self._roots = roots
        self._origins = {normalize("NFC", place): normalize("NFC", origin) for place, origin in origins.items()}
        self._stored = {normalize("NFC", path): path for path in paths}
        self.paths = self._stored.values()
        self._most_words = 1 + sum(
            max((path.count(" ") for path in some), default=0) for some in (self.paths, origins.values())
        )
        self._by_last: dict[str, list[str]] = {}
        for path in self._stored:
            self._by_last.setdefault(path.rpartition("/")[2], []).append(path)

    def ending(self, head: str) -> tuple[str, list[str]] | None:
        """The name that `head` ends in, with the files that it may mean. `None` if it is no file's name."""
        head = " ".join(head.split(" ")[-self._most_words :])
        if re.search(r"://\S*\Z|(?<![\w./-])\d*\Z", head):  # a URL, a time or a ratio
            return None
        # Only the files can tell where a name with spaces starts, so the longest that is known wins.
        for start in _STARTS.finditer(head):
            if known := self._known(head[start.start() :]):
                return known
        return self._unknown(re.split(r"[^\w./\\@~+-]", head)[-1])

    def start_before(self, text: str, end: int, earliest: int) -> int:
        """Where the name that `ending` finds before `end` starts."""
        head = text[max(earliest, end - _PATH_CHARACTERS) : end].rpartition("\n")[2]
        head = " ".join(head.split(" ")[-self._most_words :])
        for start in _STARTS.finditer(head):
            if self._known(head[start.start() :]):
                return end - len(head) + start.start()
        return end - len(re.split(r"[^\w./\\@~+-]", head)[-1].lstrip("_"))

    def starting(self, tail: str) -> tuple[str, list[str]] | None:
        """The same, for the name that `tail` starts with."""
        tail = " ".join(tail.split(" ")[: self._most_words])
        for end in reversed([end.start() for end in re.finditer(r"(?<=\S)(?![\w/\\-]|\.\w)", tail)]):
            if known := self._known(tail[:end]):
                return known
        return self._unknown(re.split(r"[^\w./\\@~+-]", tail)[0].rstrip("."))

    def _unknown(self, word: str) -> tuple[str, list[str]] | None:
        return (self.shown(word), []) if _FILE_LIKE.fullmatch(word) and not _HOST.fullmatch(word) else None

    def _known(self, written: str) -> tuple[str, list[str]] | None:
        """As it is, as Windows has it, or with the escapes of Markdown, the shell or a URL."""
        spellings = written, written.replace("\\", "/"), re.sub(r"\\([\W_])", r"\1", written), unquote(written)
        for name in dict.fromkeys(spellings):
            if known := self._find(normalize("NFC", name).removeprefix("./").removeprefix(UNPACKED)):
                return self._as_text(*known)
        return None

    def _as_text(self, name: str, files: list[str]) -> tuple[str, list[str]]:
        path = normalize("NFC", files[0])
        in_context = any(path.startswith(root) for root in self._roots if root.endswith("/context/"))
        is_document = len(files) == 1 and in_context and path.lower().endswith(BINARY_DOCUMENTS)
        if is_document and (copy := text_copy(path, self._stored.__contains__)):
            return self.shown(copy), [self._stored[copy]]
        return name, files

    def _find(self, name: str) -> tuple[str, list[str]] | None:
        for root in "", *self._roots:
            if root + name in self._stored:
                return self.shown(name), [self._stored[root + name]]
        if (unpacked := name.replace("/context/", f"/context/{UNPACKED}", 1)) in self._stored:
            return self.shown(unpacked), [self._stored[unpacked]]
        own = os.path.expanduser(name) if name.startswith("~/") else name
        for place, origin in self._origins.items():
            if f"{own}/".startswith(f"{origin}/") and (path := place + own[len(origin) :]) in self._stored:
                return self.shown(path), [self._stored[path]]
        paths = [path for path in self._by_last.get(name.rpartition("/")[2], ()) if path.endswith(f"/{name}")]
        if not paths:
            return None
        return self.shown(paths[0]) if len(paths) == 1 else name, [self._stored[path] for path in paths]

    def shown(self, path: str) -> str:
        return next((path[len(root) :] for root in self._roots if path.startswith(root)), path)


def _fill(citations: list[dict[str, Any]], file: IO[str]) -> None:
    def parts(line: int, end: int) -> dict[str, range]:
        return {
            "before": range(line - LINES_AROUND, line),
            "text": range(line, min(end + 1, line + RANGE_LINES)),
            "after": range(end + 1, end + 1 + LINES_AROUND),
        }

    wanted = [parts(citation["line"], citation["end_line"]) for citation in citations]
    numbers = sorted({number for each in wanted for part in each.values() for number in part})
    quotes = [(each["line"], each["end_line"], quote) for each in citations for quote in each.get("quotes", ())]
    lines, count = _read(file, numbers, quotes)
    for citation, each in zip(citations, wanted, strict=True):
        if citation["end_line"] > count:
            citation["problem"] = f"The file ends at line {count}" if count else "The file is empty"
            continue
        shown = {name: [lines[number] for number in part if number in lines] for name, part in each.items()}
        more = ["..."] * (citation["end_line"] not in each["text"])
        citation.update(shown, text="\n".join(shown["text"] + more), verified=True)


def _read(file: IO[str], wanted: list[int], quotes: list[tuple[int, int, Quote]]) -> tuple[dict[int, str], int]:
    """These lines, and how many were seen on the way. A file, or one line of it, may be larger than memory."""
    lines: dict[int, str] = {}
    first, count = 1, 0
    while first <= wanted[-1] and (block := file.read(_BLOCK_CHARACTERS)):
        if not count and "\0" in block[:1024]:
            raise OSError("The file is binary, or UTF-16 with no byte-order mark")
        last = first + block.count("\n")
        count = last - block.endswith("\n")
        if here := wanted[bisect_left(wanted, first) : bisect_right(wanted, count)]:
            pieces = block.split("\n")
            for number in here:
                line = lines.get(number, "") + pieces[number - first]
                line = line.removesuffix("\r") if number < last else line
                lines[number] = line if len(line) <= LINE_CHARACTERS else f"{line[:LINE_CHARACTERS]}..."
        if due := [(start, end, quote) for start, end, quote in quotes if start <= count and end >= first]:
            pieces = block.split("\n")
            for start, end, quote in due:
                if not quote.is_found:
                    quote.read("".join(pieces[max(start - first, 0) : end - first + 1]))
        first = last
    return lines, count
