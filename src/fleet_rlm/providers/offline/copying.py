"""Copying the host's files into a new folder, which no sandbox can reach yet."""

import os
import stat
from collections.abc import Generator, Iterable
from contextlib import suppress

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.providers.offline.jail.descriptors import closing
from fleet_rlm.sandbox.archives import Entry, OnUnreadable

_KERNEL_CHUNK_BYTES = 2**26
_CHUNK_BYTES = 2**20


def copy_entries(
    entries: Iterable[Entry], folder: int, on_unreadable: OnUnreadable | None
) -> Generator[int, None, None]:
    """Gives what unpacking `tar_stream` would, in the open `folder`. Yields the size of each part as it is copied."""
    made = {""}
    links = []

    def make_folder(name: str) -> None:
        if name not in made:
            make_folder(name.rpartition("/")[0])
            with suppress(FileExistsError):  # The disk may not tell "A" from "a".
                os.mkdir(name, dir_fd=folder)
            made.add(name)

    for path, name in entries:
        if name.startswith("/") or ".." in name.split("/"):
            raise WorkspaceError(f"{name!r:.200} would lie outside the folder that it is sent to.")
        make_folder(name.rpartition("/")[0])
        try:
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                links.append((os.readlink(path), name))
                continue
            if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
                raise OSError(0, "It is not a regular file", str(path))
            source = (
                os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK) if stat.S_ISREG(status.st_mode) else None
            )
        except OSError as error:
            if on_unreadable is None:
                raise
            on_unreadable((path, name), error)
            continue
        if source is None:
            make_folder(name)
            continue
        mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with closing(source), closing(os.open(name, flags, mode, dir_fd=folder)) as target:
            done = 0
            while done < status.st_size:
                if not (count := _copy_part(source, target, done, status.st_size - done)):
                    raise WorkspaceError(f"{path} shrank while it was being sent. Try again.")
                done += count
                yield count
    # Last, so that nothing is written through one. A folder of the same name holds files that were asked for by name.
    for destination, name in links:
        with suppress(FileExistsError):
            os.symlink(destination, name, dir_fd=folder)


def _copy_part(source: int, target: int, offset: int, most: int) -> int:
    """The kernel's copy shares blocks where the disk can. macOS lacks it, and Linux refuses it between most disks."""
    if most > _CHUNK_BYTES:
        with suppress(AttributeError, OSError):
            if count := os.copy_file_range(source, target, min(most, _KERNEL_CHUNK_BYTES), offset):
                return count
    return os.write(target, os.pread(source, min(most, _CHUNK_BYTES), offset))
