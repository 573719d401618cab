"""The room that one user's uploads have on the disk. It all blocks.

An upload on its way is a draft whose files already have their full length, so it counts from its first byte. Drafts
are made, lengthened and moved under one lock for each user, which holds across the server's processes.
"""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from fleet_rlm.server.access import Access
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.units import in_units
from fleet_rlm.stored import make_private_folder, try_lock

BLOCK_BYTES = 4096
"""What a folder, or the smallest file, is counted as."""
_SPARE_BYTES = 200 * 10**6
"""Left on the disk for the database."""


class Draft:
    """Where an upload arrives. Its lock tells it from one that a killed server left."""

    def __init__(self, conversation: Path) -> None:
        self._folder = conversation / "arriving" / secrets.token_hex(8)
        self._folder.mkdir(parents=True)
        self._lock = try_lock(self._folder / "lock")
        self.path = self._folder / "content"

    def discard(self) -> None:
        """With whatever has not been moved out of it."""
        if self._lock:
            self._lock.release()
        shutil.rmtree(self._folder, ignore_errors=True)


class Quota:
    """Hold `lock()` for any other method."""

    def __init__(self, access: Access, quota_bytes: int | None) -> None:
        self._access, self._quota = access, quota_bytes
        self._conversations = access.folder / "conversations"

    def lock(self) -> FileLock:
        """The user's own."""
        make_private_folder(folder := self._access.config.home / "locks")
        return FileLock(folder / f"uploads-{self._access.key}")

    def used(self) -> int:
        """By all of the user's conversations."""
        drafts = self._conversations.glob("*/arriving/*/content")
        uploads = [*self._conversations.glob("*/uploads/*"), *drafts]
        return sum(max(size or 0, BLOCK_BYTES) for upload in uploads for size in sizes_in(upload))

    def require(self, size: int) -> int:
        """Refuse unless there is room for so many more bytes. Gives all the room that there is."""
        self._discard_abandoned()
        room = shutil.disk_usage(self._access.config.home).free - _SPARE_BYTES
        if self._quota:
            left = max(0, self._quota - self.used())
            if size > left:
                message = f"Your uploads may take {in_units(self._quota)} in all, and {in_units(left)} of that is left."
                raise ApiError(413, "over_quota", f"{message} Remove some, or delete a conversation.")
            room = min(room, left)
        if size > room:
            raise ApiError(507, "save_failed", f"The server's disk has room for only {in_units(max(0, room))}.")
        return room

    def _discard_abandoned(self) -> None:
        for draft in self._conversations.glob("*/arriving/*"):
            with suppress(OSError):
                if lock := try_lock(draft / "lock"):
                    lock.release()
                    shutil.rmtree(draft)


def sizes_in(upload: Path) -> list[int | None]:
    """Of a file, or of each file in a folder, with `None` for each folder. What is being deleted is passed over."""
    sizes: list[int | None] = []
    paths = [] if upload.is_dir() else [str(upload)]
    for folder, _, names in os.walk(upload):
        sizes.append(None)
        paths += [os.path.join(folder, name) for name in names]
    for path in paths:
        with suppress(FileNotFoundError):
            sizes.append(os.path.getsize(path))
    return sizes
