"""Runs in a sandbox as `sitecustomize`, and refuses what a mounted object store refuses. It binds only Python."""

import errno
import os
import sys
from typing import Any

MOUNTS_VARIABLE = "EMULATOR_OBJECT_STORES"

_MOUNTS = tuple(f"{mount}/" for mount in os.environ.get(MOUNTS_VARIABLE, "").split(os.pathsep) if mount)
# For each audit event, which of its arguments are paths.
_REFUSED = {
    "os.rename": slice(0, 2),
    "os.link": slice(0, 2),
    "os.symlink": slice(1, 2),
    "os.chmod": slice(0, 1),
    "os.chown": slice(0, 1),
    "os.truncate": slice(0, 1),
    "sqlite3.connect": slice(0, 1),
}


def _refuse_unsupported(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if flags & (os.O_WRONLY | os.O_RDWR) and _is_mounted(path):
            edits_in_place = not flags & (os.O_TRUNC | os.O_EXCL) and os.path.exists(path)
            if edits_in_place or flags & os.O_APPEND:
                raise OSError(errno.EPERM, os.strerror(errno.EPERM), path)
    elif event in _REFUSED:
        for path in filter(_is_mounted, arguments[_REFUSED[event]]):
            number = errno.ENOSYS if event == "os.rename" else errno.EPERM
            raise OSError(number, os.strerror(number), path)


def _is_mounted(path: Any) -> bool:
    return not isinstance(path, int) and os.path.realpath(os.fsdecode(path)).startswith(_MOUNTS)


if __name__ == "sitecustomize":
    sys.addaudithook(_refuse_unsupported)
