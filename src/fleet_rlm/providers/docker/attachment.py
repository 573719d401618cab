"""A container's stdin and stdout as files. The engine carries them, and stderr, on one connection."""

import contextlib
import io
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from fleet_rlm.forks import hold_forks, tell_of_forks

_FRAME_HEADER = struct.Struct(">BxxxL")  # the stream, and the size of what follows
_STDERR = 2
_STDERR_TAIL_BYTES = 2000


class Attachment(io.RawIOBase):
    """Reads stdout. Made before the container starts, it misses nothing."""

    def __init__(self, api: Any, name: str, on_close: Callable[[], None]) -> None:
        self._unread = 0
        self._stderr = b""
        with hold_forks():
            self._attached = api.attach_socket(name, {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1})
            # The SDK gives a TLS socket, a named pipe or an ssh process as it is, and wraps a plain socket.
            self._socket = getattr(self._attached, "_sock", self._attached)
            self._socket.settimeout(None)
            self._frames = self._socket.makefile("rb")
            tell_of_forks(self)
        self.input = _Input(self._socket, on_close)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            while not self._unread:
                stream, size = _FRAME_HEADER.unpack(self._frames.read(_FRAME_HEADER.size))
                if stream == _STDERR:
                    self._stderr = (self._stderr + self._frames.read(size))[-_STDERR_TAIL_BYTES:]
                else:
                    self._unread = size
            count: int = self._frames.readinto(memoryview(buffer)[: self._unread])
        except Exception:  # Each kind of connection breaks in its own way.
            return 0
        self._unread -= count
        return count

    def stderr_tail(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    def hang_up(self) -> None:
        """Wakes a thread that reads or writes. Safe to call twice."""
        with contextlib.suppress(Exception):
            self._socket.shutdown(socket.SHUT_RDWR)
        for part in (self._socket, self._frames, self._attached._response):
            with contextlib.suppress(Exception):
                part.close()

    def _leave_to_parent(self) -> None:
        """A child that kept the connection open would keep the container after the host's death."""
        self.input.on_close = lambda: None
        if (descriptor := self._socket.fileno()) >= 0:
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


class _Input(io.RawIOBase):
    """Named pipes and ssh cannot be closed in one direction, so closing this is left to `on_close`."""

    def __init__(self, connection: Any, on_close: Callable[[], None]) -> None:
        self._connection = connection
        self.on_close = on_close

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        try:
            self._connection.sendall(data)
        except Exception as error:
            raise BrokenPipeError(str(error)) from error
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self.on_close()
