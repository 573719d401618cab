"""What all stored files share: a version, a lock, and writes that survive a killed writer.

`docs/architecture.md` lists the formats.
"""

import json
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.forks import finalize_here
from fleet_rlm.hosts import IS_WINDOWS, remove_folder

if TYPE_CHECKING:
    from filelock import BaseFileLock

logger = logging.getLogger(__name__)

_DRAFT_SUFFIX = ".fleet-rlm-draft"
_ABANDONED_SECONDS = 600


def refuse_newer(stored: object, known: int, what: str) -> None:
    """Call it before anything else is read, as a newer format would look like damage."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if isinstance(version, int) and version > known:
        raise ConfigurationError(f"{what} has format version {version}. Upgrade fleet-rlm to open it.")


def try_lock(path: Path) -> "BaseFileLock | None":
    """The lock, held, or `None` if another holds it. The system drops it when its process ends, however it does."""
    import filelock  # It is slow to import, and hooks into forks: a program that takes no lock should have neither.

    lock = filelock.FileLock(path, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def temporary_folder(owner: object, prefix: str) -> tuple[Path, Callable[[], object]]:
    """A new folder, and what removes it. If nobody calls that, it goes with its owner or at the program's exit."""
    folder = Path(tempfile.mkdtemp(prefix=prefix))
    return folder, finalize_here(owner, lambda: remove_folder(folder))


def make_private_folder(folder: Path) -> None:
    """Make it, if it is not there, so that only its owner can look into it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_private(path: Path, mode: str) -> IO[bytes]:
    """Open it with no buffer. If it or its folder is new, only its owner can read that."""
    make_private_folder(path.parent)
    return open(path, mode, buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


@contextmanager
def replacing(path: Path, permissions: int, draft_prefix: str = ".") -> Iterator[IO[bytes]]:
    """A draft that takes the place of `path`, in one step, if the block ends well.

    `permissions` are for a new file. One that is there keeps its own, so that a private file stays private.
    """
    draft = path.with_name(f"{draft_prefix}{secrets.token_hex(8)}{_DRAFT_SUFFIX}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            if path.exists() and not IS_WINDOWS:  # There, a read-only draft could not be removed.
                shutil.copymode(path, draft)
            yield file
        _replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, path: Path) -> None:
    """Windows refuses while a reader or a virus scanner has the file open, which is seldom for long."""
    is_in_use, patience = retry_if_exception_type(PermissionError), stop_after_delay(2 if IS_WINDOWS else 0)
    Retrying(retry=is_in_use, stop=patience, wait=wait_fixed(0.02), reraise=True)(draft.replace, path)


def remove_abandoned_drafts(folder: Path) -> None:
    """Clear up after killed writers. A draft that was written to lately may be a living one's."""
    for draft in folder.glob(f".*{_DRAFT_SUFFIX}"):
        with suppress(OSError):  # It has just taken its place, or it is another user's.
            if time.time() - draft.lstat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def write_whole(path: Path, content: bytes, draft_prefix: str = ".") -> None:
    """A reader finds all of the old content or all of the new, even after a power cut. A new file is private."""
    remove_abandoned_drafts(path.parent)
    with replacing(path, 0o600, draft_prefix) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def append_row(path: Path, row: Mapping[str, Any]) -> None:
    """Add a line of JSON to a private file. Several processes may do so at once."""
    line = json.dumps(row, separators=(",", ":")).encode() + b"\n"
    with open_private(path, "a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # A torn line must not spoil this one too.
                line = b"\n" + line
        while line:
            line = line[file.write(line) :]


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Each row of a file of JSON lines. A damaged line is skipped, with a warning."""
    return Tail(path).read(is_growing=False)


class Tail:
    """Reads a file of JSON lines that others append to, each time from where it left off."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._number = path, 0, 1

    def read(self, *, is_growing: bool = True) -> Iterator[dict[str, Any]]:
        """The rows that are new since the last call."""
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:
                    row = None
                number, is_whole = self._number, line.endswith(b"\n")
                if row is None and is_growing and not is_whole:
                    return  # Its writer may not be done.
                self._offset, self._number = self._offset + len(line), number + is_whole
                if isinstance(row, dict):
                    yield row
                elif line.strip():
                    logger.warning("Line %d of %s is damaged, and was skipped.", number, self._path)
