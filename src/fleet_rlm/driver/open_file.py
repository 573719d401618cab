"""One open file across a fork: its position, its locks, and what has been written to it since."""

from __future__ import annotations

import fcntl
import os
import stat
import struct
from contextlib import suppress

_SAMPLE_BYTES = 32 * 2**10
_END = 2**63 - 1
_LOCK_LAYOUT = "hhqqi4x"  # Linux's `struct flock`: type, whence, start, length, process


class OpenFile:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.name = f"descriptor {descriptor}"
        self.flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        self.appends = bool(self.flags & os.O_APPEND)
        self.writes = self.flags & os.O_ACCMODE != os.O_RDONLY
        self.locks: list[tuple[int, int, int]] = []
        self.may_hold_lock = False
        self._ends: bytes | None = None
        self.mark()

    def mark(self) -> None:
        self._offset = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        self.status = os.fstat(self.descriptor)

    def survey(self, original: int) -> None:
        """In the copy, while the original waits. There, closing a second descriptor would drop its record locks."""
        with suppress(OSError):
            self.name = os.readlink(self._link)
        with suppress(OSError):
            self._find_record_locks(original)
        if not stat.S_ISREG(self.status.st_mode):
            return
        with suppress(OSError), open(self._link, "rb", buffering=0) as second:
            if self.writes and self._offset == self.status.st_size and not self.has_changed():
                self._ends = self._read_ends(second.fileno())
            try:
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.may_hold_lock = True  # Nothing says whose it is.

    def let_go(self) -> None:
        """Where `rewind` may be needed, the position stays shared: it shows what the original goes on to write."""
        if self._ends is None or self.may_hold_lock:
            self.stop_sharing()

    def stop_sharing(self) -> None:
        self._ends = None
        self.reopen(self.flags)

    def reopen(self, flags: int) -> None:
        """Stop sharing the position and any `flock`, and go back to the position that was marked."""
        with suppress(OSError):
            private = os.open(self._link, flags)
            os.dup2(private, self.descriptor, inheritable=False)
            os.close(private)
            self.seek_back()

    def seek_back(self) -> None:
        os.lseek(self.descriptor, self._offset, os.SEEK_SET)

    def has_changed(self) -> bool:
        was, now = self.status, os.fstat(self.descriptor)
        return (now.st_size, now.st_mtime_ns, now.st_nlink) != (was.st_size, was.st_mtime_ns, was.st_nlink)

    def is_sqlite(self) -> bool:
        with suppress(OSError):
            return os.pread(self.descriptor, 16, 0) == b"SQLite format 3\0"
        return False

    def rewind(self) -> bool:
        """Cut off what was added, if it came through this descriptor and the file still has its old start and end."""
        now = os.fstat(self.descriptor)
        if self._ends is None or now.st_nlink != self.status.st_nlink:
            return False
        with suppress(OSError), open(self._link, "rb", buffering=0) as second:
            grew_here = os.lseek(self.descriptor, 0, os.SEEK_CUR) == now.st_size > self._offset
            if grew_here and os.readlink(self._link) == self.name and self._read_ends(second.fileno()) == self._ends:
                os.ftruncate(self.descriptor, self._offset)
                return True
        return False

    def retake_locks(self) -> bool:
        try:
            for kind, start, end in self.locks:
                how = fcntl.LOCK_EX if kind == fcntl.F_WRLCK else fcntl.LOCK_SH
                fcntl.lockf(self.descriptor, how | fcntl.LOCK_NB, 0 if end == _END else end - start, start)
        except OSError:
            return False
        return True

    @property
    def _link(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"

    def _read_ends(self, readable: int) -> bytes:
        size = min(self._offset, _SAMPLE_BYTES)
        return os.pread(readable, size, 0) + os.pread(readable, size, self._offset - size)

    def _find_record_locks(self, original: int) -> None:
        """The kernel names one lock in a range, so ask again on both sides of it."""
        ranges = [(0, _END)]
        for start, end in ranges:
            question = struct.pack(_LOCK_LAYOUT, fcntl.F_WRLCK, 0, start, 0 if end == _END else end - start, 0)
            answer = fcntl.fcntl(self.descriptor, fcntl.F_GETLK, question)
            kind, _, first, length, holder = struct.unpack(_LOCK_LAYOUT, answer)
            if kind == fcntl.F_UNLCK:
                continue
            first, last = max(first, start), min(first + length if length else _END, end)
            if holder != original:
                # Another's read lock hides ours, and the lock of a description has no process.
                self.may_hold_lock |= kind == fcntl.F_RDLCK or holder == -1
            elif self.writes or kind == fcntl.F_RDLCK:
                self.locks.append((kind, first, last))
            ranges += [(low, high) for low, high in ((start, first), (last, end)) if low < high]
