"""Removing a folder that untrusted code has filled."""

import contextlib
import os
import sys

from .descriptors import closing, open_folder


def remove_tree(path: str) -> None:
    """Follows no link. Each subfolder is moved to the top before it is emptied, so that depth costs nothing."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path):
            os.unlink(path)
            return
        _unlock(path)
        with open_folder(path) as top:
            pending = _empty(".", top)
            while pending:
                name = pending.pop()
                pending += _empty(name, top)
                os.rmdir(name, dir_fd=top)
        os.rmdir(path)


def _empty(name: str, top: int) -> list[str]:
    """Delete a folder's files, and return the names that its subfolders now have at the top."""
    moved = []
    with open_folder(name, top) as folder:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                if entry.stat(follow_symlinks=False).st_mode & 0o700 != 0o700:
                    _unlock(entry.name, folder)
                moved.append(os.urandom(12).hex())
                os.rename(entry.name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
            else:
                os.unlink(entry.name, dir_fd=folder)
    return moved


def _unlock(name: str, parent: int | None = None) -> None:
    """A sandbox that still uses a volume could swap the folder for a link at any moment."""
    if sys.platform == "linux":
        with closing(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)) as folder:
            os.chmod(f"/proc/self/fd/{folder}", 0o700)
    else:
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)
