"""What the host has done in a sandbox apart from cells. Each job runs in a fresh worker.

A path is given with its `place`: the volume, which it cannot leave, or one of the driver's folders, to start from.
"""

from __future__ import annotations

import functools
import os
import stat
from contextlib import suppress

from .folders import files_under, folder, working_folder
from .helpers import volume
from .helpers.processes import run as run
from .transfer import discard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHUNK_BYTES = 2**20


def perform(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"value": globals()[name](**arguments)}
    except OSError as error:
        number = error.errno or (110 if isinstance(error, TimeoutError) else None)
        return {"errno": number, "message": error.strerror or str(error), "path": arguments.get("path")}


def _locate(place: str, path: str, *, follow: bool = True) -> str:
    if place == "volume":
        return volume.resolve(path, follow=follow)
    joined = os.path.join(folder(place), path)
    return os.path.realpath(joined) if follow else os.path.normpath(joined)


def prepare_volume(stamp: str) -> tuple[str, bytes]:
    """Its path, and the stamp of its format. A new volume gets this one."""
    for name in volume.FOLDERS:
        os.makedirs(volume.resolve(name), exist_ok=True)
    found = b""
    with suppress(OSError):  # Another sandbox is writing the same.
        if os.path.exists(volume.resolve("meta/format.json")):
            found, _ = read("volume", "meta/format.json", 4096)
        else:
            volume.save_to_volume("meta/format.json", stamp)
    return volume.resolve(""), found


def read(place: str, path: str, max_bytes: int, start: int = 0) -> tuple[bytes, int]:
    with open(os.open(_locate(place, path), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if start:  # A pipe cannot seek.
            file.seek(start)
        return file.read(min(size, max_bytes)) or b"", size


def write(place: str, path: str, content: bytes) -> None:
    target = _locate(place, path)
    volume.write_whole(target, [content], stat.S_IMODE(os.stat(target).st_mode) if os.path.exists(target) else 0o644)


def remove(place: str, path: str, recursive: bool) -> None:
    target = _locate(place, path, follow=False)
    if target == _locate(place, "", follow=False):
        raise PermissionError(13, "The root cannot be removed")
    _remove(target, recursive)


def _remove(path: str, recursive: bool = True) -> None:
    if recursive and os.path.isdir(path) and not os.path.islink(path):
        import shutil

        shutil.rmtree(path)
    else:
        os.unlink(path)


def tree(place: str, path: str, max_depth: int, max_entries: int) -> tuple[list[list[Any]], bool]:
    """Entries of `[path, kind, size]`, nearest first, and whether any were left out."""
    start = _locate(place, path)
    if os.path.isfile(start):
        return [[os.path.normpath(path), "file", os.path.getsize(start)]], False
    entries: list[list[Any]] = []
    cut = False
    folders = [(start, path, 1)]
    for real, shown, depth in folders:
        for name in sorted(os.listdir(real)):
            if depth > max_depth or len(entries) == max_entries:
                cut = True
                break
            with suppress(FileNotFoundError):
                status = os.lstat(f"{real}/{name}")
                kind = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}.get(stat.S_IFMT(status.st_mode), "file")
                entry = os.path.normpath(os.path.join(shown, name))
                entries.append([entry, kind, status.st_size if kind == "file" else 0])
                if kind == "folder" and os.access(f"{real}/{name}", os.R_OK | os.X_OK):
                    folders.append((f"{real}/{name}", entry, depth + 1))
    return entries, cut


def new_artifacts(seen: str, room: int, count: int) -> str:
    from .media import pack_changes

    return pack_changes(seen, room, count)


def export(place: str, path: str, room: list[int] | None = None) -> str:
    """Put a file or a folder in an archive for the host, under the name `.`. `room` is the most bytes and entries."""
    import tarfile

    source, name = _locate(place, path), os.urandom(16).hex()
    os.stat(source)
    size = 0

    def add(member: tarfile.TarInfo) -> tarfile.TarInfo:
        nonlocal size
        tar.inodes.clear()  # type: ignore[attr-defined]  # Or a file's second name would become a link.
        size += member.size
        if room and (size > room[0] or len(tar.getmembers()) >= room[1]):
            raise OSError(f"It is more than the {room[0]:,} bytes or {room[1]:,} files that may still come out")
        return member

    try:
        with tarfile.open(os.path.join(folder("transfer"), name), "w") as tar:
            tar.add(source, ".", filter=add)
    except OSError:
        discard(f"@{name}")
        raise
    return f"@{name}"


def export_for(worker: str, path: str, room: list[int]) -> tuple[str, str]:
    """As `export`, for a path that this worker's code gave. Also returns it as an absolute one."""
    path = os.path.join(working_folder(worker), path)
    return export("workspace", path, room), path


def unpack(
    archive: str,
    place: str,
    path: str = "",
    stale: list[str] | None = None,
    clear: bool = False,
    to_workspace: str = "",
) -> None:
    """Put the host's archive or folder at `path`, after removing what is `stale`, or everything if `clear`.

    The folder named `to_workspace` is a link to the workspace, which so gets its files.
    """
    root, sent = _locate(place, path), os.path.join(folder("transfer"), archive[1:])
    for name in os.listdir(root) if clear else stale or ():
        with suppress(FileNotFoundError, NotADirectoryError):
            _remove(os.path.join(root, name))
    if to_workspace and not os.path.islink(link := os.path.join(root, to_workspace)):
        with suppress(FileNotFoundError):
            _remove(link)
        os.makedirs(os.path.dirname(link), exist_ok=True)
        os.symlink(os.path.relpath(_locate("workspace", ""), os.path.dirname(link)), link)
    if os.path.isdir(sent):
        try:
            if to_workspace and os.path.isdir(tree := os.path.join(sent, to_workspace)):
                _move_contents(tree, folder("workspace"))
                _remove(tree)
            _move_contents(sent, root)
        finally:
            _remove(sent)
        return
    import tarfile

    try:
        with tarfile.open(sent) as tar:
            # Not `extractall`, which renames, and sets modes and times: an object store refuses those.
            for member in tar:
                target = os.path.normpath(os.path.join(root, member.name))
                if place == "volume":
                    target = volume.resolve(target, follow=False)
                if member.isdir():
                    os.makedirs(target, exist_ok=True)
                elif member.issym():
                    os.makedirs(os.path.dirname(target), exist_ok=True)
                    with suppress(FileNotFoundError):
                        os.unlink(target)
                    os.symlink(member.linkname, target)
                elif content := tar.extractfile(member):
                    volume.write_whole(
                        target, iter(functools.partial(content.read, min(member.size, _CHUNK_BYTES)), b""), member.mode
                    )
    finally:
        discard(archive)


def _move_contents(source: str, target: str) -> None:
    import shutil

    for name in os.listdir(source):
        old, new = f"{source}/{name}", f"{target}/{name}"
        if os.path.isdir(old) and os.path.isdir(new) and not (os.path.islink(old) or os.path.islink(new)):
            _move_contents(old, new)
            continue
        with suppress(FileNotFoundError):
            _remove(new)
        shutil.move(old, new)  # It copies where it must: the first Landlock lets nothing change its folder.


def edits(action: str, **arguments: Any) -> Any:
    from . import edits

    return getattr(edits, action)(**arguments)


def citations(text: str, roots: list[str]) -> list[dict[str, Any]]:
    from .citations import check

    return check(text, files_under(folder("workspace")) + files_under(folder("context")), roots)


def survey(paths: list[str], words: list[str]) -> dict[str, object]:
    from .survey import survey

    return survey(paths, words)
