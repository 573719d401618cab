"""Building the sandbox's root folder out of parts of the host's."""

import contextlib
import os
import struct

from . import libc
from .descriptors import closing

_READ_ONLY, _NO_SETUID, _BIND, _RECURSIVE, _PRIVATE = 1, 2, 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
# Any folder will do that is sure to exist, and of which nothing is to be shown.
_BUILDING_SITE = "/dev/pts"
_OPEN_FOLDERS = ("/tmp/", "/dev/shm/")


class NewRoot:
    """`root / "/a"` is where the sandbox's `/a` is while that is being built."""

    def __init__(self) -> None:
        _mount("", "/", "", _RECURSIVE | _PRIVATE)
        with open("/proc/self/mounts", "rb") as table:
            points = {os.fsdecode(line.split()[1].replace(b"\\040", b" ")) for line in table}
        self._around_mounts = {point[:end] for point in points for end, letter in enumerate(point) if letter == "/"}
        _mount("tmpfs", _BUILDING_SITE, "tmpfs", _NO_SETUID, "mode=755")

    def __truediv__(self, path: str) -> str:
        return _BUILDING_SITE + path

    def mount(self, kind: str, path: str, options: str = "") -> None:
        os.makedirs(self / path)
        _mount(kind, self / path, kind, _NO_SETUID, options)

    def bind(self, source: str, path: str, *, writable: bool = False) -> None:
        if not os.path.exists(self / path):
            is_folder = os.path.isdir(source)
            os.makedirs(self / (path if is_folder else os.path.dirname(path)), exist_ok=True)
            if not is_folder:
                os.mknod(self / path)
        cover(self / path, source)
        if not writable:  # Landlock would not see to that inside /tmp, all of which it lets the sandbox change.
            read_only = struct.pack("QQQQ", _READ_ONLY, 0, 0, 0)
            libc.call("syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(self / path), _AT_RECURSIVE, read_only, 32)

    def show(self, readable: list[str], on_the_way: list[str], own: tuple[str, ...]) -> None:
        """Make these paths of the host exist under the same names, apart from the sandbox's `own` folders.

        That shows much beside them, links above all, and Landlock decides what can be opened. In `/tmp` it lets all
        be opened, so there only what is readable is shown.
        """
        self._show_parts("", [path for path in (*readable, *on_the_way) if not _is_in(path, *own)])
        for path in sorted([*readable, *map(_first_link, on_the_way)]):
            if path.startswith(_OPEN_FOLDERS) and not os.path.lexists(self / path):
                self._show(path, [path])

    def _show(self, path: str, wanted: list[str]) -> None:
        if os.path.islink(path):
            os.makedirs(os.path.dirname(self / path), exist_ok=True)
            os.symlink(os.readlink(path), self / path)
        elif os.path.isfile(path) or (path in wanted and _is_in(path, "/sys")):  # Neither can hold a socket.
            self.bind(path, path)
        elif os.path.isdir(path):
            os.makedirs(self / path, exist_ok=True)
            if _is_in(path, "/sys") or path in self._around_mounts:
                self._show_parts(path, wanted)  # The kernel lays no overlay on a folder with mounts in it.
            else:
                self._overlay(path)

    def _show_parts(self, folder: str, wanted: list[str]) -> None:
        whole = _is_in(folder, *wanted)
        names = {path[len(folder) + 1 :].partition("/")[0] for path in wanted if path.startswith(f"{folder}/")}
        with contextlib.suppress(PermissionError), os.scandir(folder or "/") as entries:
            if whole or not _is_in(folder, "/sys"):
                names |= {entry.name for entry in entries if whole or entry.is_symlink()}
        for name in names:
            path = f"{folder}/{name}"
            if os.path.isdir(self / path) or not os.path.lexists(self / path):  # Our own files win.
                self._show(path, wanted)

    def _overlay(self, path: str) -> None:
        """Not a bind mount, through which the host's Unix sockets would answer. Our own files go on top."""
        with closing(os.open(self / path, os.O_PATH)) as ours, closing(os.open(path, os.O_PATH)) as hosts:
            layers = f"/proc/self/fd/{ours}:/proc/self/fd/{hosts}"  # A name could hold ":" or ",".
            _mount("overlay", self / path, "overlay", _READ_ONLY | _NO_SETUID, f"lowerdir={layers}")


def _is_in(path: str, *folders: str) -> bool:
    return path.startswith(folders) and any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _first_link(path: str) -> str:
    steps = (path[:end] for end, letter in enumerate(f"{path}/") if letter == "/")
    return next(filter(os.path.islink, steps), "") if path.startswith(_OPEN_FOLDERS) else ""


def cover(target: str, source: str) -> None:
    _mount(source, target, "", _BIND | _RECURSIVE)


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    try:
        libc.call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
    except OSError as error:
        raise OSError(f"cannot mount {target.removeprefix(_BUILDING_SITE) or '/'}: {error.strerror}") from None
