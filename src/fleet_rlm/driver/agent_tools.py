"""The sandbox's side of the agent's tools: the helpers, with results cut to a page before they travel."""

from __future__ import annotations

import functools
import io
import json
import os
import re
import stat
from contextlib import redirect_stderr
from itertools import islice

from . import jobs
from .cells import clip
from .folders import folder
from .helpers import HELPERS, files, processes, text, volume
from .helpers.formats import MARKS, compression_of, encoding_of, unread_compression
from .helpers.lines import declared_encoding, text_size, with_lf
from .helpers.search import hits, line_pattern
from .output import without_redraws

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

PAGE_CHARACTERS = 16_000
_PAGE_LINES = 400
_MATCH_CHARACTERS = 400
_REWRITTEN_BYTES = 2**24  # No model writes a larger file out again, so what replaces one is new.
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_TIMED_OUT = 124  # as `timeout` has it


def perform(request: str) -> str:
    """One line of JSON: the result and what the helpers said that they left out, or the error."""
    name, arguments = json.loads(request)
    try:
        with redirect_stderr(io.StringIO()) as notes:
            value = (globals().get(name) or HELPERS[name])(**arguments)
        reply = {"value": value, "notes": clip(notes.getvalue().strip(), 1500)}
    except Exception as error:
        reply = {"kinds": [kind.__name__ for kind in type(error).__mro__], "message": clip(str(error), 4000)}
    return json.dumps(reply, ensure_ascii=False).encode(errors="replace").decode()


def fitting(items: Iterable[Any], room: int = PAGE_CHARACTERS) -> list[Any]:
    """As many of the first as fit on a page, and at least one."""
    page: list[Any] = []
    for item in items:
        if (room := room - len(json.dumps(item, ensure_ascii=False)) - 2) < 0 and page:
            break
        page.append(item)
    return page


def read_lines(path: str, start_line: int, end_line: int | None, encoding: str) -> dict[str, Any]:
    last = start_line + _PAGE_LINES - 1 if end_line is None else end_line
    if last < start_line:
        raise ValueError(f"end_line must be at least start_line; got {start_line} to {last}.")
    if os.path.exists(stored := files.as_stored(path)) and not os.path.isfile(stored):
        raise IsADirectoryError(f"{path} is not a file. For a folder, use list_files.")
    last = min(last, start_line + PAGE_CHARACTERS)
    lines = list(io.StringIO(files.read_file(path, start_line, last + 1, encoding=encoding)))
    if not lines and start_line > 1:
        raise ValueError(f"{path} ends before line {start_line}.")
    numbered = zip(range(start_line, last + 1), (line.removesuffix("\n") for line in lines), strict=False)
    page = fitting(f"{number}: {clip(line, PAGE_CHARACTERS // 2)}" for number, line in numbered)
    return {"text": "\n".join(page), "next_line": start_line + len(page) if len(page) < len(lines) else None}


def list_paths(path: str, glob: str | list[str], offset: int) -> dict[str, Any]:
    found = files.find_files(glob, path) if glob else files.list_files(path)
    return _page("paths", found[offset:], offset) | {"total": len(found)}


def search(pattern: str, paths: list[str], glob: str | list[str], ignore_case: bool, offset: int) -> dict[str, Any]:
    regex = line_pattern(pattern, ignore_case, False)
    found = hits(regex, paths, glob, offset, offset + _PAGE_LINES + 1)
    for match in found:
        line, hit = match["text"], regex.search(match["text"])
        start = max(0, hit.start() - _MATCH_CHARACTERS // 2) if hit and len(line) > _MATCH_CHARACTERS else 0
        end = start + _MATCH_CHARACTERS
        match["text"] = "[...]" * bool(start) + line[start:end] + "[...]" * (len(line) > end)
    return _page("matches", found, offset)


def _page(name: str, rest: list[Any], offset: int) -> dict[str, Any]:
    page = fitting(rest[:_PAGE_LINES])
    return {name: page, "next_offset": offset + len(page) if len(page) < len(rest) else None}


def edit(path: str, old: str, new: str) -> dict[str, Any]:
    path = files.as_stored(path)
    mark, encoding, original = _load(path)
    if _NOT_UTF_8.search(original):
        raise ValueError(f"{path} is not {encoding.upper()} text. Change it with run_python.")
    # The model is shown LF, whatever the file has.
    content, old = with_lf(original), text.plain(old)
    starts = [match.start() for match in islice(re.finditer(f"(?={re.escape(old)})", content), 6)]
    lines = [content.count("\n", 0, start) + 1 for start in starts]
    if not starts:
        raise ValueError(f"`old` is not in {path}. Copy it exactly, with its indentation and without line numbers.")
    if len(starts) > 1:
        where = ", ".join(map(str, lines[:5])) + " and more" * (len(lines) > 5)
        raise ValueError(f"`old` is in {path} more than once, at lines {where}. Add the text around it.")
    edited = _with_ends_of(original, content.replace(old, text.plain(new)))
    return _store(path, mark + edited.encode(encoding)) | {"line": lines[0]}


def write(path: str, content: str) -> dict[str, Any]:
    """What reading does not show stays as the file has it: its encoding, byte-order mark and line ends."""
    path = files.as_stored(path)
    if not os.path.isfile(path) or os.path.getsize(path) > _REWRITTEN_BYTES:
        _refuse_compressed(path)
        return _store(path, content.encode(declared_encoding(path) or "utf-8"))
    mark, encoding, original = _load(path)
    if "\0" in original or (_NOT_UTF_8.search(original) and not content.isascii()):
        raise ValueError(f"{path} is not {encoding.upper()} text. Change it with run_python, or delete it first.")
    kept = content if "\r\n" in content else _with_ends_of(original, content)
    data = mark + kept.removeprefix("\ufeff" if mark else "").encode(encoding)
    if data != content.encode():
        return _store(path, data) | {"kept": "the file's own line ends, encoding and byte-order mark"}
    return _store(path, data)


def _with_ends_of(original: str, text: str) -> str:
    """`text`, which has LFs, with each line ending as it does in `original`, or as the one that it replaces."""
    from difflib import SequenceMatcher

    if "\n" not in original and "\r" in original:
        return text.replace("\n", "\r")
    ends = ["\r\n" if line.endswith("\r") else "\n" for line in original.split("\n")[:-1]]
    if len(set(ends)) < 2:
        return text.replace("\n", ends[0]) if ends else text
    old, (*new, unended) = with_lf(original).split("\n")[:-1], text.split("\n")
    # Matching is slow, so it gets only what lies between the first change and the last.
    head = _alike_at_start(old, new)
    tail = _alike_at_start(old[head:][::-1], new[head:][::-1])
    changes = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail]).get_opcodes()
    kept = ends[:head]
    for _, start, stop, new_start, new_stop in changes:
        kept += [ends[max(0, head + min(start + step, stop - 1))] for step in range(new_stop - new_start)]
    kept += ends[len(ends) - tail :]
    return "".join(line + end for line, end in zip(new, kept, strict=True)) + unended


def _alike_at_start(old: list[str], new: list[str]) -> int:
    shorter = min(len(old), len(new))
    return next((at for at in range(shorter) if old[at] != new[at]), shorter)


def _refuse_compressed(path: str) -> None:
    if os.path.isfile(path):
        with open(path, "rb") as file:
            head = file.read(1024)
        if compression_of(head) or unread_compression(path, head):
            raise ValueError(f"{path} is compressed. Write its text to another file, or change it with run_python.")


def _load(path: str) -> tuple[bytes, str, str]:
    """Its byte-order mark, its encoding and its text."""
    _refuse_compressed(path)
    with open(path, "rb") as file:
        data = file.read()
    mark, encoding = next(filter(data.startswith, MARKS), b""), encoding_of(data, declared_encoding(path))
    return mark, encoding, data[len(mark) :].decode(encoding, "surrogateescape")


def _store(path: str, data: bytes) -> dict[str, Any]:
    mode = os.stat(path).st_mode if os.path.exists(path) else None
    jobs.write("workspace", path, data)
    if mode and os.stat(path).st_mode != mode:  # The umask took a part of it.
        os.chmod(path, stat.S_IMODE(mode))
    return {"size_bytes": os.path.getsize(path)}


def run_command(command: str, timeout: float, watch: list[str]) -> dict[str, Any]:
    from .statuses import run_watching

    try:
        done, failed = run_watching(command, timeout, watch)
    except TimeoutError as error:
        return {"exit_code": _TIMED_OUT, "stdout": "", "stderr": str(error)}
    stdout, stderr = without_redraws(done["stdout"]), without_redraws(done["stderr"])
    stderr = clip(stderr, max(PAGE_CHARACTERS // 3, PAGE_CHARACTERS - len(stdout)))
    stdout = clip(stdout, PAGE_CHARACTERS - min(len(stderr), PAGE_CHARACTERS // 2))
    hidden = {clip(call, 200): code for call, code in islice(failed.items(), 5) if not done["exit_code"]}
    result = {"exit_code": done["exit_code"], "stdout": stdout, "stderr": stderr}
    return result | ({"failed_inside": hidden} if hidden else {})


def stop_process(process_id: str) -> dict[str, Any]:
    processes.kill_process(process_id)
    return processes.read_process_logs(process_id, PAGE_CHARACTERS // 2)


def read_buffer(name: str, offset: int) -> dict[str, Any]:
    values = text.get_buffer(name)
    shown = [_as_data(value) for value in values[offset : offset + _PAGE_LINES + 1]]
    return _page("values", shown, offset) | {"total": len(values)}


def _as_data(value: object) -> object:
    try:
        if len(json.dumps(value, ensure_ascii=False, allow_nan=False)) <= PAGE_CHARACTERS // 2:
            return value
    except (TypeError, ValueError):
        pass
    return clip(value if isinstance(value, str) else repr(value), PAGE_CHARACTERS // 2)


def fill_buffer(name: str, values: list[Any]) -> None:
    text.clear_buffer(name)
    for value in values:
        text.add_buffer(name, value)


def read_memory(path: str, start_line: int) -> dict[str, Any]:
    return read_lines(volume.resolve(path), start_line, None, "utf-8-sig")


def list_memory(offset: int) -> dict[str, Any]:
    root = volume.resolve("memory")
    found = [os.path.relpath(path, root) for path in files.find_files("*", root)]
    return _page("paths", found[offset:], offset) | {"total": len(found)}


def require(paths: list[str]) -> None:
    for path in paths:
        os.stat(files.as_stored(path))


def measure(path: str) -> dict[str, int]:
    found = files.find_files("*", path)
    return {"files": len(found), "size_bytes": sum(map(_text_size, found))}


def _text_size(path: str) -> int:
    try:
        return text_size(path)
    except OSError:  # The chunks will tell of it.
        return os.path.getsize(path)


def next_chunk(path: str, size: int, start: int) -> dict[str, Any] | None:
    """The chunks in turn, in a worker that serves one map."""
    return next(_chunks(path, size, start), None)


@functools.cache
def _chunks(path: str, size: int, start: int) -> Iterator[dict[str, Any]]:
    """Of numbered lines, which are whole unless one is longer than a chunk. Small files share a chunk."""
    context = folder("context") + "/"
    rows: list[str] = []
    number, room, size_bytes, first, last, current = 1, size, 0, "", "", ""

    def finished() -> list[dict[str, Any]]:
        chunk = {"number": number, "where": f"{first} to {last}", "size_bytes": size_bytes, "text": "\n".join(rows)}
        return [chunk] if rows and number >= start else []

    for name, line_number, data in _lines(path, size):
        row = f"{line_number}: " + data.decode("utf-8-sig", "replace").rstrip("\r\n")
        if rows and len(row) >= room:
            yield from finished()
            rows, number, room, size_bytes = [], number + 1, size, 0
        last = f"{name.removeprefix(context)}:{line_number}"
        first = first if rows else last
        if not rows or name != current:
            row, current = f"==> {name.removeprefix(context)} <==\n{row}", name
        rows.append(row)
        room, size_bytes = room - len(row) - 1, size_bytes + len(data)
    yield from finished()


def _lines(path: str, longest: int) -> Iterator[tuple[str, int, bytes]]:
    with files.noting_left_out("map_chunks") as left_out:
        for name in files.matching_files("*", path, left_out):
            for number, data in files.numbered_pieces(name, lambda file: file.readline(longest), left_out):
                yield name, number, data
