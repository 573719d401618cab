"""What a model is shown of files and folders before its first step. The cost is the same for an input of any size."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import islice, zip_longest

from ..folders import folder as sandbox_folder
from ..output import without_redraws
from .copies import ARCHIVES, UNPACKED
from .files import as_stored, as_text
from .formats import BadFile, binary_kind, compression_of, encoding_of, is_utf8, unread_compression
from .lines import FALSE_ENDS, declared_encoding, has_false_ends, open_utf8, with_lf

_SAMPLE_BYTES = 2**20
_WINDOW_BYTES = 2**15
_WINDOWS = 8
_ENTRIES = 2000
_GUIDES = ("AGENTS.md", "README.md", "README.rst", "README.txt", "README", "readme.md")


def preview(path: str, room: int) -> tuple[int, str]:
    """Its size, and a description with about `room` characters of its content."""
    try:
        if os.path.isfile(path) and os.path.isdir(unpacked := as_stored(path)):
            size, listing = _folder(unpacked, room)
            return size, f"{path}: an archive, which the helpers read as a folder. It is unpacked in {listing}"
        if why := _why_packed(path):
            size = os.path.getsize(path)
            advice = "The helpers do not read inside it, but code can try to. Say so if it matters"
            return size, f"{path}: {size:,} bytes, an archive that was not unpacked: {why}. {advice}"
        return _folder(path, room) if os.path.isdir(path) else (os.path.getsize(path), _file(path, room))
    except OSError as error:
        return 0, f"{path} cannot be read: {error.strerror}"


def _why_packed(path: str) -> str | None:
    """The host leaves a note where the archive's folder would be."""
    if not path.lower().endswith(ARCHIVES):
        return None
    context = sandbox_folder("context") + "/"
    note = context + UNPACKED + os.path.abspath(path).removeprefix(context)
    with suppress(OSError), open(note, encoding="utf-8", errors="replace") as file:
        return file.read(300)
    return None


def _file(path: str, room: int) -> str:
    title = f"{path}: {os.path.getsize(path):,} bytes"
    if (copy := as_text(path)) != path:
        return f"{title}. Its text is in {_file(copy, room)}"
    with open(path, "rb") as file:
        start = file.read(10)
    compression, encoding = compression_of(start), encoding_of(start, declared_encoding(path))
    sample, notes = b"", []
    try:
        with open_utf8(path) as file:
            sample = file.read(_SAMPLE_BYTES)
    except BadFile as error:
        notes.append(f"it cannot be read to its end. {error.strerror}")
    title += f" of {compression}" * bool(compression)
    if unread := unread_compression(path, sample[:1024]):
        return f"{title}, left out of searches: it is {unread}"
    if kind := binary_kind(sample[:1024]):
        return f"{title}, {kind}. It is not searched or cited; code can read it"
    if compression or encoding != "utf-8":
        title += f" in {encoding}" * (not compression)
        notes.append("search_files and read_file give its text, but a bare open() does not")
    is_whole = len(sample) < _SAMPLE_BYTES
    if not is_utf8(sample):
        name = declared_encoding(path) or "UTF-8"
        notes.append(f"it has bytes that are not {name}, which show as \ufffd and match no word: say so if it matters")
    text = with_lf(sample.decode("utf-8-sig", "replace").removesuffix("" if is_whole else "\r"))
    if has_false_ends(text):
        notes.append(f"it {FALSE_ENDS}")
    if is_whole:
        count = text.count("\n") + (text[-1:] not in ("", "\n"))
        lines, end = f"{count:,} line{'s' * (count != 1)}", text
    else:
        estimate, end = _from_start(path, compression, sample) if compression else _from_windows(path, encoding)
        lines = f"about {int(float(f'{estimate:.2g}')):,} lines" if estimate > 1 else "in very long lines, or just one"
    return f"{title}, {lines}{''.join(f' ({note})' for note in notes)}, {_ends(text, end, room)}"


def _from_start(path: str, compression: str, sample: bytes) -> tuple[float, str]:
    """The number of lines. The end could be had only by unpacking all."""
    from .unpacking import estimated_size

    return (sample.count(b"\n") or sample.count(b"\r")) * estimated_size(path, compression) / len(sample), ""


def _from_windows(path: str, encoding: str) -> tuple[float, str]:
    """The number of lines, and the end."""
    size = os.path.getsize(path)
    last = max(0, size - _WINDOW_BYTES + 3)
    starts = [last * step // (_WINDOWS - 1) // 4 * 4 for step in range(_WINDOWS)]  # Between UTF-32's characters
    with open(path, "rb") as file:
        windows = [os.pread(file.fileno(), _WINDOW_BYTES, start) for start in starts]
    texts = [with_lf(window.decode(encoding, "replace")) for window in windows]
    return sum(text.count("\n") for text in texts) * size / sum(map(len, windows)), texts[-1]


def _ends(start: str, end: str, room: int) -> str:
    start, end = without_redraws(start[:_WINDOW_BYTES]).rstrip(), without_redraws(end[-_WINDOW_BYTES:]).rstrip()
    if len(start) <= room and start == end:
        return f"in full:\n{start}"
    tail_room = room * 2 // 5 if end else 0
    head, tail = start[: room - tail_room], end[max(0, len(end) - tail_room) :]
    head = head.rpartition("\n")[0].rstrip() or head + "..."
    if not end:
        return f"starting:\n{head}\n..."
    return f"starting:\n{head}\n... and ending:\n" + (tail.partition("\n")[2] or "..." + tail)


class _Entry:
    def __init__(self, path: str, name: str, size: int | None) -> None:
        """A folder has no `size` until its own entries are added up."""
        self.path, self.name, self.is_folder = path, name, size is None
        self.size, self.files = size or 0, int(size is not None)
        self.inside: list[_Entry] = []
        self.is_listed = self.is_counted = not self.is_folder

    def __str__(self) -> str:
        if not self.is_folder:
            return f"{self.name}: {self.size:,} bytes"
        if not self.is_counted and not self.files:
            return f"{self.name}/: not counted"
        least = "at least " * (not self.is_counted)
        return f"{self.name}/: {least}{self.files:,} file{'s' * (self.files != 1)}, {least}{self.size:,} bytes"


def _folder(path: str, room: int) -> tuple[int, str]:
    top = _scan(path)
    shown: set[_Entry] = set()
    level, depth = top.inside, 1
    while level and (room > 0 or not shown):
        for entry in level:
            if (room := room - len(str(entry)) - 2 * depth - 1) > 0 or not shown:
                shown.add(entry)
        in_turn = zip_longest(*(entry.inside for entry in level if entry in shown))  # So that each folder shows some.
        level, depth = [inner for turn in in_turn for inner in turn if inner], depth + 1
    guides = [name for name in _GUIDES if os.path.isfile(os.path.join(path, name))]
    advice = f". It describes itself in {' and '.join(guides)}" * bool(guides)
    return top.size, "\n".join([f"{top}{advice}", *_rows(top, shown, "  ")])


def _rows(folder: _Entry, shown: set[_Entry], indent: str) -> list[str]:
    listed = [entry for entry in folder.inside if entry in shown]
    rows = [row for entry in listed for row in (f"{indent}{entry}", *_rows(entry, shown, indent + "  "))]
    if listed and ((rest := len(folder.inside) - len(listed)) or not folder.is_listed):
        rows.append(f"{indent}... and {'at least ' * (not folder.is_listed)}{rest:,} more")
    return rows


def _scan(path: str) -> _Entry:
    """The entries nearest the top. No folder gets more than half of what is left, so that the next is seen too."""
    folders, left = [_Entry(path, path, None)], _ENTRIES
    for folder in folders:
        if not (share := left // 2):
            break
        with suppress(OSError), os.scandir(folder.path) as entries:
            found = list(islice(entries, share))
            left, folder.is_listed = left - len(found), next(entries, None) is None
            sizes = ((each, None if each.is_dir(follow_symlinks=False) else os.lstat(each).st_size) for each in found)
            inside = (_Entry(each.path, each.name, size) for each, size in sizes if each.name != ".git")
            folder.inside = sorted(inside, key=lambda entry: (entry.name[0] == ".", not entry.is_folder, entry.name))
        folders += [entry for entry in folder.inside if entry.is_folder]
    for folder in reversed(folders):
        folder.size = sum(entry.size for entry in folder.inside)
        folder.files = sum(entry.files for entry in folder.inside)
        folder.is_counted = folder.is_listed and all(entry.is_counted for entry in folder.inside)
    return folders[0]
