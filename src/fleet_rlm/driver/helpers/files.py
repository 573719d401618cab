"""Reading, listing and finding the sandbox's files. Relative paths start at the working directory, the workspace."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from contextlib import contextmanager
from itertools import islice

from ..folders import folder
from .copies import ARCHIVES, BINARY_DOCUMENTS, NOTICE, UNPACKED, text_copy
from .formats import BadFile, unread_compression
from .lines import FALSE_ENDS, count_lfs, declared_encoding, has_false_ends, head_of, is_context, open_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator
    from typing import IO, Any

    from .globs import LeftOut

    Path = str | os.PathLike[str]
    Paths = Path | Iterable[Path]

IN_SANDBOX = __package__ == "_fleet_rlm.helpers"
_NAMES_IN_A_NOTE = 5
_PATH_CHARACTERS = 4096


def read_file(path: Path, start_line: int = 1, end_line: int | None = None, *, encoding: str = "utf-8-sig") -> str:
    """Return a file's text with LF line ends: all, or lines start_line to end_line (from 1, as grep -n counts)."""
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"read_file takes one path, not a {type(path).__name__}. Call it for each file.")
    if start_line < 1 or (end_line is not None and end_line < start_line):
        raise ValueError(f"Lines count from 1, and end_line is at least start_line; got {start_line} to {end_line}")
    advice = "If it is UTF-16 or Latin-1, pass encoding='utf-16' or 'latin-1'; if binary, use open(path, 'rb')."
    stored = as_stored(path)
    stored = as_text(stored) if encoding.startswith("utf-8") else stored
    given = declared_encoding(stored) if encoding == "utf-8-sig" else encoding
    problem = f"{path} is not {given or 'utf-8'} text"
    if os.path.isfile(stored) and (compressed := _unread_compression(stored, head_of(stored, encoding=given))):
        raise ValueError(f"{path} is {compressed}.")
    try:
        with open_lines(stored, "utf-8" if encoding == "utf-8" else "utf-8-sig", "strict", encoding=given) as file:
            whole = start_line == 1 and end_line is None
            text = file.read() if whole else "".join(islice(file, start_line - 1, end_line))
    except UnicodeError as error:
        raise ValueError(f"{problem} ({error}). {advice}") from None
    if "\0" in text[:1024]:
        raise ValueError(f"{problem} (it has NUL bytes). {advice}")
    text = text.replace("\r\n", "\n")
    if IN_SANDBOX and whole and has_false_ends(text):
        print(f"[{os.fsdecode(path)} {FALSE_ENDS}; splitlines() miscounts]", file=sys.stderr)
    return text


def list_files(path: Paths = ".") -> list[str]:
    """Return the sorted paths directly inside a folder; those of folders end in "/"."""
    found = set()
    for name in map(as_stored, as_names(path)):
        if os.path.isdir(name):
            with os.scandir(name) as entries:
                found |= {entry.path.removeprefix("./") + "/" * entry.is_dir() for entry in entries}
        else:
            found |= set(find_files("*", name))
    return sorted(found)


def find_files(pattern: Paths = "*", path: Paths = ".") -> list[str]:
    """Return the sorted paths of all files under `path`, outside .git, that match a glob: "*.{py,md}", "src/**/a?"."""
    globs, paths = as_names(pattern), as_names(path)
    # As `find` has it, with the folder first.
    if globs and all(map(os.path.isdir, globs)):
        if all(is_glob(name) and not os.path.exists(name) for name in paths):
            globs, paths = paths, globs
        elif paths == ["."] and not matching_files(globs, paths, defaultdict(set)):
            globs, paths = ["*"], globs
    with noting_left_out("find_files") as left_out:
        return matching_files(globs, paths, left_out)


def matching_files(glob: Paths, path: Paths, left_out: LeftOut) -> list[str]:
    """Each once: in the order of the paths, and sorted under each."""
    from . import globs

    return globs.select(as_names(glob), map(_searchable, as_names(path)), left_out)


def _searchable(name: str) -> str:
    """A file, a folder or a glob."""
    path = as_stored(name)
    if os.path.isfile(path) or os.path.isdir(path):
        return path
    if "\n" in path or len(path) > _PATH_CHARACTERS:
        raise ValueError(f"{path!r:.80} is text, not a path. To search text, use grep(text, pattern).")
    if not is_glob(path):
        os.stat(path)
        raise OSError(f"{path} is not a regular file or a folder.")
    return path


def numbered_pieces(path: str, read: Callable[[IO[str]], str], left_out: LeftOut) -> Iterator[tuple[int, bytes]]:
    """What each `read` gives, and the number of its first line. A file may be larger than memory."""
    try:
        if not has_text(path, head_of(path), left_out):
            return
        with open_lines(path, "utf-8", "surrogateescape") as file:
            number = 1
            while piece := read(file):
                if number == 1 and piece.startswith(NOTICE):
                    left_out["the scans or other parts that are named in line 1 of"].add(path)
                try:
                    data = piece.encode()
                except UnicodeEncodeError:
                    data = piece.encode(errors="surrogateescape")
                    note_bad_bytes(path, left_out)
                yield number, data
                number += count_lfs(data)
    except BadFile as error:
        left_out[f"the rest of a compressed file ({error.strerror})"].add(path)
    except OSError:
        left_out["what cannot be read"].add(path)


def note_bad_bytes(path: str, left_out: LeftOut) -> None:
    left_out[f"the bytes that are not {declared_encoding(path) or 'UTF-8'} in"].add(path)


def has_text(path: str, head: bytes, left_out: LeftOut) -> bool:
    """By the `head_of` it. If it has none, `left_out` says why."""
    if compressed := _unread_compression(path, head):
        left_out[f"what is {compressed}"].add(path)
    elif b"\0" in head[:1024]:
        left_out["binary files, or UTF-16 with no byte-order mark"].add(path)
    else:
        return True
    return False


def _unread_compression(path: str, head: bytes) -> str | None:
    if head.isascii() and b"\0" not in head:  # Most files, and at no cost.
        return None
    return unread_compression(path, head)


@contextmanager
def noting_left_out(helper: str) -> Iterator[LeftOut]:
    """What the block adds is named on stderr at its end."""
    left_out: LeftOut = defaultdict(set)
    yield left_out
    for what, paths in left_out.items():
        more = f" and {len(paths) - _NAMES_IN_A_NOTE} more" if len(paths) > _NAMES_IN_A_NOTE else ""
        print(f"[{helper} left out {what}: {', '.join(sorted(paths)[:_NAMES_IN_A_NOTE])}{more}]", file=sys.stderr)


def is_glob(path: str) -> bool:
    return any(sign in path for sign in "*?[{")


def as_names(given: Any) -> list[str]:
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
    if is_document and is_context(path):
        return text_copy(path, os.path.isfile) or path
    return path


def _as_unpacked(path: str) -> str:
    """An archive that the user named is a folder, so a path may go on inside it."""
    if not (IN_SANDBOX and any(suffix in path.lower() for suffix in ARCHIVES)):
        return path
    context, archive = folder("context") + "/", os.path.abspath(path)
    inside = archive.removeprefix(context)
    while not os.path.exists(archive):
        archive = os.path.dirname(archive)
    is_file = archive.startswith(context) and os.path.isfile(archive)
    is_unpacked = is_file and os.path.isdir(context + UNPACKED + archive.removeprefix(context))
    start = "" if not os.path.isabs(path) and os.getcwd() + "/" == context else context
    return start + UNPACKED + inside if is_unpacked else path


def as_stored(path: Path) -> str:
    """A name from macOS spells "é" as two characters, and looks the same as one that is typed."""
    from unicodedata import normalize

    path = _as_unpacked(os.path.expanduser(os.fsdecode(path)))
    return next(filter(os.path.exists, (path, normalize("NFC", path), normalize("NFD", path))), path)
