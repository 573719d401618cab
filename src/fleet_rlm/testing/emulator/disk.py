"""A sandbox's files: a folder of the host that stands for `/`.

The emulator is not confined and the sandbox's code is, so no link that the code has made is ever followed.
"""

import contextlib
import errno
import os
import posixpath
import secrets
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fleet_rlm.providers.offline.jail.removal import remove_tree
from fleet_rlm.testing.emulator.refusal import Refusal

_CODES = {errno.ENOENT: "FILE_NOT_FOUND", errno.ELOOP: "FILE_ACCESS_DENIED", errno.EACCES: "FILE_ACCESS_DENIED"}


class Disk:
    """A temporary folder. An error of the system becomes a `Refusal`."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="fleet-rlm-emulator-")).resolve()
        # Not a TemporaryDirectory, which warns at exit before an emulator that stops at exit has had its turn.
        weakref.finalize(self, remove_tree, str(self.folder))

    def host_path(self, path: str) -> Path:
        """Where the sandbox's own processes find an absolute path."""
        return self.folder.joinpath(*_names(path))

    def read(self, path: str) -> IO[bytes]:
        """Open a regular file."""
        with self._parent(path, create=False) as (parent, name):
            return os.fdopen(_open_regular(parent, name, os.O_RDONLY), "rb")

    @contextlib.contextmanager
    def write(self, path: str, *, atomic: bool) -> Iterator[IO[bytes]]:
        """Write a file, making the folders above it. Unless it is atomic, a failed write leaves what it had written."""
        with self._parent(path, create=True) as (parent, name):
            draft = f".upload-{secrets.token_hex(8)}" if atomic else name
            try:
                with os.fdopen(_open_regular(parent, draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
                    yield file
                if atomic:
                    os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            finally:
                if atomic:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(draft, dir_fd=parent)

    def remove(self, path: str, *, recursive: bool) -> None:
        """Remove a file, link or folder."""
        with self._parent(path, create=False) as (parent, name):
            if name == ".":
                raise Refusal("INVALID_FILE_PATH", "/ cannot be removed")
            if not stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode):
                os.unlink(name, dir_fd=parent)
            elif recursive:
                shutil.rmtree(name, dir_fd=parent)
            else:
                os.rmdir(name, dir_fd=parent)

    def erase(self) -> None:
        """Remove the whole disk."""
        remove_tree(str(self.folder))

    @contextlib.contextmanager
    def _parent(self, path: str, *, create: bool) -> Iterator[tuple[int, str]]:
        *folders, name = _names(path) or ["."]
        try:
            with contextlib.ExitStack() as stack:
                parent = None
                for folder in [str(self.folder), *folders]:
                    if create and parent is not None:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(folder, dir_fd=parent)
                    parent = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                    stack.callback(os.close, parent)
                assert parent is not None
                yield parent, name
        except ConnectionError:
            raise  # From the upload, not from the disk.
        except OSError as error:
            raise Refusal(_CODES.get(error.errno or 0, "INVALID_FILE_PATH"), f"{path}: {error.strerror}") from None


def _open_regular(parent: int, name: str, flags: int) -> int:
    # Without O_NONBLOCK, a named pipe would stop the whole emulator.
    descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=parent)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file")
    return descriptor


def _names(path: str) -> list[str]:
    if not path.startswith("/") or "\0" in path:
        raise Refusal("INVALID_FILE_PATH", f"{path!r} is not an absolute path")
    return [name for name in posixpath.normpath(path).split("/") if name]
