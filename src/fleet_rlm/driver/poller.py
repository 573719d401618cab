"""Reading and writing many descriptors on one thread, without ever blocking on one of them."""

from __future__ import annotations

import os
import select

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_READ_BYTES = 65536


class Poller:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callable[[bytes], object]] = {}
        self._unwritten: dict[int, bytearray] = {}

    def watch(self, descriptor: int, reader: Callable[[bytes], object]) -> None:
        os.set_blocking(descriptor, False)
        self._readers[descriptor] = reader
        self._poll.register(descriptor, select.POLLIN)

    def forget(self, descriptor: int) -> None:
        if (self._readers.pop(descriptor, None), self._unwritten.pop(descriptor, None)) != (None, None):
            self._poll.unregister(descriptor)

    def write(self, descriptor: int, data: bytes) -> None:
        if descriptor in self._unwritten:
            self._unwritten[descriptor] += data
        elif rest := data[_write(descriptor, data) :]:
            self._unwritten[descriptor] = bytearray(rest)
            self._poll.register(descriptor, select.POLLOUT)

    def is_congested(self, descriptor: int) -> bool:
        return descriptor in self._unwritten

    def drain(self, *descriptors: int) -> None:
        """Read what the pipes hold. A writer that keeps one full cannot keep us here."""
        for descriptor, _ in self._poll.poll(0):
            if descriptor in descriptors:
                for _ in range(16):
                    if self._read(descriptor) < _READ_BYTES:
                        break

    def wait(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000 if seconds > 0 else 0):
            if unwritten := self._unwritten.get(descriptor):
                del unwritten[: _write(descriptor, unwritten)]
                if not unwritten:
                    self.forget(descriptor)
            elif descriptor in self._readers:
                self._read(descriptor)

    def _read(self, descriptor: int) -> int:
        try:
            data = os.read(descriptor, _READ_BYTES)
        except BlockingIOError:
            return 0
        self._readers[descriptor](data)
        return len(data)


def _write(descriptor: int, data: bytes | bytearray) -> int:
    try:
        return os.write(descriptor, data)
    except BlockingIOError:
        return 0
