"""Reading, listing and searching the sandbox's files. Relative paths start at the working directory, the workspace."""

from __future__ import annotations

import os
import sys

from .text import line_pattern

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_BLOCK_CHARACTERS = 2**16  # Each read allocates this much, however small the file.
_NAMES_IN_A_NOTE = 5


def read_file(path: str, start_line: int = 1, end_line: int | None = None, *, encoding: str = "utf-8-sig") -> str:
    """Return a text file's content: all of it, or lines start_line to end_line (from 1, both included)."""
    from itertools import islice

    if start_line < 1 or (end_line is not None and end_line < start_line):
        raise ValueError(f"Lines count from 1, and end_line is at least start_line; got {start_line} to {end_line}")
    advice = "If it is UTF-16 or Latin-1, pass encoding='utf-16' or 'latin-1'; if binary, use open(path, 'rb')."
    try:
        with open(as_stored(path), encoding=encoding) as file:
            whole = start_line == 1 and end_line is None
            text = file.read() if whole else "".join(islice(file, start_line - 1, end_line))
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding.removesuffix('-sig')} text ({error}). {advice}") from None
    if "\0" in text[:1024]:
        raise ValueError(f"{path} is not {encoding.removesuffix('-sig')} text (it has NUL bytes). {advice}")
    return text


def list_files(path: str = ".") -> list[str]:
    """Return the sorted paths directly inside a folder; those of folders end in "/"."""
    with os.scandir(as_stored(path)) as entries:
        return sorted(entry.path.removeprefix("./") + "/" * entry.is_dir() for entry in entries)


def find_files(pattern: str = "*", path: str = ".") -> list[str]:
    """Return the sorted paths of all files under `path`, outside .git, that match a glob: "*.py", "src/**/a?.md"."""
    left_out: dict[str, list[str]] = {}
    found = matching_files(pattern, path, left_out)
    report_left_out("find_files", left_out)
    return found


def search_files(
    pattern: str,
    path: str = ".",
    *,
    glob: str = "*",
    ignore_case: bool = False,
    fixed: bool = False,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Return {path, line, text} for every line that matches the regex, in a file or the files under a folder."""
    from itertools import islice

    if limit is not None and limit < 1:
        raise ValueError(f"limit must be positive or None, got {limit}")
    search = line_pattern(pattern, ignore_case, fixed).search
    left_out: dict[str, list[str]] = {}
    matches = (
        match for file in matching_files(glob, path, left_out) for match in matching_lines(file, search, left_out)
    )
    found = list(islice(matches, limit))
    if more := next(matches, None):
        print(f"[search_files stopped at limit={limit}; next is {more['path']}:{more['line']}]", file=sys.stderr)
    report_left_out("search_files", left_out)
    return found


def matching_lines(
    path: str, search: Callable[[str], object], left_out: dict[str, list[str]]
) -> Iterator[dict[str, Any]]:
    """Holds one block of lines at a time, so a file may be larger than memory."""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            if b"\0" in os.pread(file.fileno(), 1024, 0):
                left_out.setdefault("binary or UTF-16 files", []).append(path)
                return
            first, damaged = 1, False
            while block := file.read(_BLOCK_CHARACTERS) + file.readline():
                if not damaged and (damaged := "\ufffd" in block):
                    left_out.setdefault("the bytes that are not UTF-8 in", []).append(path)
                lines = block.removesuffix("\n").split("\n")
                for number, line in enumerate(lines, first):
                    if search(line):
                        yield {"path": path, "line": number, "text": line}
                first += len(lines)
    except OSError:
        left_out.setdefault("what cannot be read", []).append(path)


def matching_files(pattern: str, path: str, left_out: dict[str, list[str]]) -> list[str]:
    root = as_stored(path)
    if os.path.isfile(root):
        return [root] if _matches(["**", *_parts(pattern)], _parts(root)) else []
    if os.path.isabs(pattern):
        raise ValueError(f"The glob {pattern!r} is absolute. Give its folder as `path`, and the rest as the glob.")
    glob = _parts(pattern) if "/" in pattern else ["**", *_parts(pattern)]
    found = []
    folders = [root]
    for folder in folders:
        try:
            entries = list(os.scandir(folder))
        except OSError:
            if folder is root:
                raise
            left_out.setdefault("what cannot be read", []).append(folder.removeprefix("./"))
            continue
        for entry in entries:
            shown = entry.path.removeprefix("./")
            if entry.is_dir(follow_symlinks=False):
                if entry.name != ".git":
                    folders.append(entry.path)
            elif os.path.isdir(entry):
                left_out.setdefault("links to folders", []).append(shown)
            elif _matches(glob, _parts(entry.path[len(root) :])):
                if os.path.isfile(entry):
                    found.append(shown)
                else:
                    left_out.setdefault("broken links and special files", []).append(shown)
    return sorted(found)


def _parts(path: str) -> list[str]:
    from unicodedata import normalize

    return [part for part in normalize("NFC", path).split("/") if part not in ("", ".")]


def _matches(glob: list[str], parts: list[str]) -> bool:
    from fnmatch import fnmatchcase

    if not glob:
        return not parts
    if glob[0] == "**":
        return any(_matches(glob[1:], parts[skipped:]) for skipped in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], glob[0]) and _matches(glob[1:], parts[1:])


def as_stored(path: str) -> str:
    """A name from macOS spells "é" as two characters, and looks the same as one that is typed."""
    from unicodedata import normalize

    path = os.path.expanduser(path)
    return next(filter(os.path.exists, (path, normalize("NFC", path), normalize("NFD", path))), path)


def report_left_out(helper: str, left_out: dict[str, list[str]]) -> None:
    for what, paths in left_out.items():
        more = f" and {len(paths) - _NAMES_IN_A_NOTE} more" if len(paths) > _NAMES_IN_A_NOTE else ""
        print(f"[{helper} left out {what}: {', '.join(sorted(paths)[:_NAMES_IN_A_NOTE])}{more}]", file=sys.stderr)
