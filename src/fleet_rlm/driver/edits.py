"""Finding the files that are no longer as the host sent them. It needs no git, and reads no file but those.

A `root` is a folder or a file, such as `workspace` or `context/logs`. The path of a root that is a file is empty.
"""

from __future__ import annotations

import marshal
import os
import stat
import time
from contextlib import suppress

from .folders import folder
from .helpers.volume import write_whole
from .transfer import Transfer

CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".coverage", ".tox", ".nox")
NOT_WORK = frozenset((".git", ".venv", *CACHES))
_TICK_NANOSECONDS = 10_000_000

_Stamps = dict[str, tuple[int, int, int]]


def note_sent(roots: dict[str, list[str] | None]) -> None:
    """These files of each root, or all of them, are now as the host has them."""
    for root, paths in roots.items():
        stamps = _listing(root) if paths is None else _baseline(root)
        for path in paths or ():
            stamps.pop(path, None)
            with suppress(OSError):
                if not stat.S_ISDIR((status := os.lstat(_locate(root, path))).st_mode):
                    stamps[path] = _stamp(status)
        write_whole(_record(root), [marshal.dumps(stamps)])
        _outlast(stamps)


def touched(roots: list[str]) -> str:
    """The wire of the root, path and stamp of each file that was written since. One that has gone has no stamp."""
    found = []
    for root in roots:
        sent, now = _baseline(root), _listing(root)
        written = {path: stamp for path, stamp in now.items() if sent.get(path) != stamp}
        found += [(root, path, str(stamp)) for path, stamp in written.items()]
        found += [(root, path, "") for path in sent if path not in now]
        _outlast(written)
    return Transfer(0, 4).write(found, trusted=True)


def read(files: list[tuple[str, str]], file_bytes: int, room: int) -> str:
    """The wire of a list with each file's mode and bytes, or `None` if it is not there, or why it cannot be had."""
    versions: list[object] = []
    for root, path in files:
        try:
            versions.append(version := _read(root, path, min(file_bytes, room)))
            room -= len(version[1]) if version else 0
        except OSError as error:
            versions.append(error.strerror or str(error))
    return Transfer(0, 4).write(versions, trusted=True)


def write(files: list[tuple[str, str, str | None, bytes]]) -> list[int]:
    """Give each file this mode and content, or with no mode remove it. Returns the index of each that failed."""
    failed = []
    # Removals go first, as a file may have become a folder.
    for index, file in sorted(enumerate(files), key=lambda each: bool(each[1][2])):
        try:
            _write(*file)
        except OSError:
            failed.append(index)
    return failed


def _read(root: str, path: str, room: int) -> tuple[str, bytes] | None:
    try:
        status = os.lstat(path := _locate(root, path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(status.st_mode):
        return "link", os.fsencode(os.readlink(path))
    if not stat.S_ISREG(status.st_mode):
        return None
    if status.st_size > room:
        raise OSError("too large")
    with open(path, "rb") as file:
        return "executable" if status.st_mode & stat.S_IXUSR else "file", file.read(status.st_size)


def _write(root: str, path: str, mode: str | None, content: bytes) -> None:
    if not mode:
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            os.unlink(_locate(root, path))
        return
    path = _locate(root, path)
    if os.path.islink(path) or (mode == "link" and os.path.isfile(path)):
        os.unlink(path)
    for emptied, _, _ in os.walk(path, topdown=False):
        os.rmdir(emptied)
    if mode == "link":
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(os.fsdecode(content), path)
    else:
        write_whole(path, [content], 0o755 if mode == "executable" else 0o644)


def _locate(root: str, path: str) -> str:
    start = os.path.join(folder(""), root)
    if not path:
        return start
    path = os.path.join(os.path.realpath(start), path)
    if os.path.realpath(parent := os.path.dirname(path)) != parent:
        raise NotADirectoryError(20, "Its folder has become a link")
    return path


def _record(root: str) -> str:
    import hashlib

    return os.path.join(folder("sent"), hashlib.sha256(os.fsencode(root)).hexdigest())


def _baseline(root: str) -> _Stamps:
    with open(_record(root), "rb") as file:
        stamps: _Stamps = marshal.loads(file.read())
    return stamps


def _listing(root: str) -> _Stamps:
    if not os.path.isdir(start := _locate(root, "")):
        return {"": _stamp(os.lstat(start))} if os.path.lexists(start) else {}
    stamps = {}
    folders = [(start, "")]
    for path, prefix in folders:
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.name in NOT_WORK:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append((entry.path, f"{prefix}{entry.name}/"))
                else:
                    with suppress(FileNotFoundError):
                        stamps[prefix + entry.name] = _stamp(entry.stat(follow_symlinks=False))
    return stamps


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ctime_ns, status.st_size, status.st_ino


def _outlast(stamps: _Stamps) -> None:
    """File times move in ticks, so a second write within the same one would leave the stamp as it is."""
    if stamps and 0 <= (age := time.time_ns() - max(stamps.values())[0]) < _TICK_NANOSECONDS:
        time.sleep((_TICK_NANOSECONDS - age) / 1e9)
