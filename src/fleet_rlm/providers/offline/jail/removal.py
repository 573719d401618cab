"""Removing a folder that untrusted code has filled."""

import contextlib
import os
import sys


def remove_tree(path: str) -> None:
    """Follows no link. Each subfolder is moved to the top before it is emptied, so that depth costs nothing."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path):
            os.unlink(path)
            return
        _unlock(path)
        top = _open_folder(path)
        try:
            pending = _empty(".", top)
            while pending:
                name = pending.pop()
                pending += _empty(name, top)
                os.rmdir(name, dir_fd=top)
        finally:
            os.close(top)
        os.rmdir(path)


def _empty(name: str, top: int) -> list[str]:
    """Delete a folder's files, and return the names that its subfolders now have at the top."""
    moved = []
    folder = _open_folder(name, top)
    try:
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                if entry.stat(follow_symlinks=False).st_mode & 0o700 != 0o700:
                    _unlock(entry.name, folder)
                moved.append(os.urandom(12).hex())
                os.rename(entry.name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
            else:
                os.unlink(entry.name, dir_fd=folder)
    finally:
        os.close(folder)
    return moved


def _unlock(name: str, parent: int | None = None) -> None:
    """A sandbox that still uses a volume could swap the folder for a link at any moment."""
    if sys.platform == "linux":
        folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        try:
            os.chmod(f"/proc/self/fd/{folder}", 0o700)
        finally:
            os.close(folder)
    else:
        os.chmod(name, 0o700, dir_fd=parent, follow_symlinks=False)


def _open_folder(name: str, parent: int | None = None) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
