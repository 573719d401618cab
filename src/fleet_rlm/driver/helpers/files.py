"""Reading, listing and searching the sandbox's files. Relative paths start at the working directory, the workspace."""

from __future__ import annotations

import os
import sys

from ..folders import folder
from .copies import BINARY_DOCUMENTS, NOTICE, text_copy
from .globs import Globs, is_glob, matches, parts_of, without_braces
from .lines import FALSE_ENDS, has_false_ends, open_lines
from .patterns import line_pattern, why_no_match

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import Any

    from .patterns import Pattern

    Path = str | os.PathLike[str]
    Paths = Path | Iterable[Path]

IN_SANDBOX = __package__ == "_fleet_rlm.helpers"
NOT_IN_A_COPY = "the scans or other parts that are named in line 1 of"
_BLOCK_CHARACTERS = 2**16  # Each read allocates this much, however small the file.
_NAMES_IN_A_NOTE = 5
_PATH_CHARACTERS = 4096


def read_file(path: Path, start_line: int = 1, end_line: int | None = None, *, encoding: str = "utf-8-sig") -> str:
    """Return a file's text with LF line ends: all, or lines start_line to end_line (from 1, as grep -n counts)."""
    from itertools import islice

    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"read_file takes one path, not a {type(path).__name__}. Call it for each file.")
    if start_line < 1 or (end_line is not None and end_line < start_line):
        raise ValueError(f"Lines count from 1, and end_line is at least start_line; got {start_line} to {end_line}")
    advice = "If it is UTF-16 or Latin-1, pass encoding='utf-16' or 'latin-1'; if binary, use open(path, 'rb')."
    stored = as_stored(path)
    try:
        with open_lines(as_text(stored) if encoding.startswith("utf-8") else stored, encoding, "strict") as file:
            whole = start_line == 1 and end_line is None
            text = file.read() if whole else "".join(islice(file, start_line - 1, end_line))
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding.removesuffix('-sig')} text ({error}). {advice}") from None
    if "\0" in text[:1024]:
        raise ValueError(f"{path} is not {encoding.removesuffix('-sig')} text (it has NUL bytes). {advice}")
    text = text.replace("\r\n", "\n")
    if IN_SANDBOX and whole and has_false_ends(text):
        print(f"[{os.fsdecode(path)} {FALSE_ENDS}; splitlines() miscounts]", file=sys.stderr)
    return text


def list_files(path: Paths = ".") -> list[str]:
    """Return the sorted paths directly inside a folder; those of folders end in "/"."""
    found = set()
    for name in map(as_stored, _names(path)):
        if os.path.isdir(name):
            with os.scandir(name) as entries:
                found |= {entry.path.removeprefix("./") + "/" * entry.is_dir() for entry in entries}
        else:
            found |= set(find_files("*", name))
    return sorted(found)


def find_files(pattern: Paths = "*", path: Paths = ".") -> list[str]:
    """Return the sorted paths of all files under `path`, outside .git, that match a glob: "*.{py,md}", "src/**/a?"."""
    globs, paths = _names(pattern), _names(path)
    # As `find` has it, with the folder first.
    if globs and all(map(os.path.isdir, globs)):
        if all(is_glob(name) and not os.path.exists(name) for name in paths):
            globs, paths = paths, globs
        elif paths == ["."] and not matching_files(globs, paths, {}):
            globs, paths = ["*"], globs
    left_out: dict[str, list[str]] = {}
    found = matching_files(globs, paths, left_out)
    report_left_out("find_files", left_out)
    return found


def search_files(
    pattern: Pattern,
    path: Paths = ".",
    *,
    glob: Paths = "*",
    ignore_case: bool = False,
    fixed: bool = False,
    limit: int | None = None,
) -> list[dict[str, Any]]:
    """Return {path, line, text} for every line that matches the regex, in a file, a folder, or a list of them."""
    from itertools import islice

    if limit is not None and limit < 1:
        raise ValueError(f"limit must be positive or None, got {limit}")
    paths = _names(path)
    if paths and not is_path(paths[0]) and (is_path(pattern) or is_paths(pattern)) and not is_glob(paths[0]):
        raise FileNotFoundError(f"There is no {paths[0]!r:.200}. The order is search_files(pattern, path).")
    regex = line_pattern(pattern, ignore_case, fixed)
    left_out: dict[str, list[str]] = {}
    hits = (hit for file in text_files(glob, paths, left_out) for hit in matching_lines(file, regex.search, left_out))
    found = list(islice(hits, limit))
    if more := next(hits, None):
        print(f"[search_files stopped at limit={limit}; next is {more['path']}:{more['line']}]", file=sys.stderr)
    if not found and (why := why_no_match(regex, fixed)):
        print(f"[search_files found nothing: {why}]", file=sys.stderr)
    report_left_out("search_files", left_out)
    return found


def matching_lines(
    path: str, search: Callable[[str], object], left_out: dict[str, list[str]]
) -> Iterator[dict[str, Any]]:
    """Holds one block of lines at a time, so a file may be larger than memory."""
    try:
        with open_lines(path) as file:
            if b"\0" in os.pread(file.fileno(), 1024, 0):
                left_out.setdefault("binary or UTF-16 files", []).append(path)
                return
            first, damaged = 1, False
            while block := file.read(_BLOCK_CHARACTERS) + file.readline():
                if not damaged and (damaged := "\ufffd" in block):
                    left_out.setdefault("the bytes that are not UTF-8 in", []).append(path)
                if first == 1 and block.startswith(NOTICE):
                    left_out.setdefault(NOT_IN_A_COPY, []).append(path)
                lines = block.replace("\r\n", "\n").removesuffix("\n").split("\n")
                for number, line in enumerate(lines, first):
                    if search(line):
                        yield {"path": path, "line": number, "text": line}
                first += len(lines)
    except OSError:
        left_out.setdefault("what cannot be read", []).append(path)


def text_files(glob: Paths, path: Paths, left_out: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(map(as_text, matching_files(glob, path, left_out))))


def matching_files(glob: Paths, path: Paths, left_out: dict[str, list[str]]) -> list[str]:
    """Each once: in the order of the paths, and sorted under each."""
    globs = _names(glob)
    want = Globs(globs).want
    found: dict[str, None] = {}
    passed_over = False
    for name in _names(path):
        under = []
        for root, inside, shown, trouble in _entries(as_stored(name), left_out):
            if not want(root, inside):
                passed_over = True
            elif trouble:
                left_out.setdefault(trouble, []).append(shown)
            else:
                under.append(shown)
        found |= dict.fromkeys(sorted(under))
    if passed_over and not found:
        left_out["every file, as none matches"] = globs
    return list(found)


def _entries(path: str, left_out: dict[str, list[str]]) -> list[tuple[list[str], list[str], str, str]]:
    """Of each file that a path means: the parts of the folder and of the rest, its name, and why it is unreadable."""
    if os.path.isfile(path):
        *parents, name = parts_of(path)
        return [(parents, [name], path, "")]
    if os.path.isdir(path):
        return list(_walk(path, left_out))
    if "\n" in path or len(path) > _PATH_CHARACTERS:
        raise ValueError(f"{path!r:.80} is text, not a path. To search text, use grep(text, pattern).")
    if not is_glob(path):
        os.stat(path)
        raise OSError(f"{path} is not a regular file or a folder.")
    found = []
    for choice in without_braces(path):
        root, rest = choice, list[str]()
        while root and not os.path.exists(root):
            root, last = os.path.split(root)
            rest = parts_of(last) + rest
        if not rest:
            found += _entries(root or ".", left_out)
        elif os.path.isdir(root or "."):
            found += [entry for entry in _walk(root or ".", left_out) if matches([*rest, "**"], entry[1])]
    if not found:
        raise FileNotFoundError(f"No file matches {path!r}. As in the shell, only ** looks into folders.")
    return found


def _walk(root: str, left_out: dict[str, list[str]]) -> Iterator[tuple[list[str], list[str], str, str]]:
    folders, root_parts = [root], parts_of(root)
    for parent in folders:
        try:
            entries = list(os.scandir(parent))
        except OSError:
            if parent is root:
                raise
            left_out.setdefault("what cannot be read", []).append(parent.removeprefix("./"))
            continue
        for entry in entries:
            shown = entry.path.removeprefix("./")
            if entry.is_dir(follow_symlinks=False):
                if entry.name != ".git":
                    folders.append(entry.path)
            elif os.path.isdir(entry):
                left_out.setdefault("links to folders", []).append(shown)
            else:
                trouble = "" if os.path.isfile(entry) else "broken links and special files"
                yield root_parts, parts_of(entry.path[len(root) :]), shown, trouble


def _names(given: Any) -> list[str]:
    try:
        return [os.fsdecode(each) for each in ([given] if isinstance(given, (str, bytes, os.PathLike)) else given)]
    except TypeError:
        raise TypeError(f"Expected a path or glob, or a list of them, not {given!r:.80}") from None


def is_path(value: object) -> bool:
    """Whether it is a `Path`, or a string that names what is there."""
    if isinstance(value, str):
        # "//" is a line of code sooner than the whole file system.
        may_be = len(value) <= _PATH_CHARACTERS and bool(value.strip("/~")) and not {"\n", "\0"} & set(value)
        return may_be and os.path.exists(as_stored(value))
    return isinstance(value, os.PathLike)


def is_paths(value: object) -> bool:
    return isinstance(value, (list, tuple, set)) and is_path(next(iter(value), None))


def as_text(path: str) -> str:
    """A PDF's or Office file's text copy, if it has one; otherwise the path itself."""
    is_document = IN_SANDBOX and path.lower().endswith(BINARY_DOCUMENTS)
    if is_document and os.path.abspath(path).startswith(folder("context") + "/"):
        return text_copy(path, os.path.isfile) or path
    return path


def as_stored(path: Path) -> str:
    """A name from macOS spells "é" as two characters, and looks the same as one that is typed."""
    from unicodedata import normalize

    path = os.path.expanduser(os.fsdecode(path))
    return next(filter(os.path.exists, (path, normalize("NFC", path), normalize("NFD", path))), path)


def report_left_out(helper: str, left_out: dict[str, list[str]]) -> None:
    for what, listed in left_out.items():
        paths = set(listed)
        more = f" and {len(paths) - _NAMES_IN_A_NOTE} more" if len(paths) > _NAMES_IN_A_NOTE else ""
        print(f"[{helper} left out {what}: {', '.join(sorted(paths)[:_NAMES_IN_A_NOTE])}{more}]", file=sys.stderr)
