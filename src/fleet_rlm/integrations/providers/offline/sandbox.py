"""One offline sandbox: a private folder, and the confined driver that works in it."""

import contextlib
import os
import socket
import stat
import struct
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.integrations.providers.offline.jail import Jailed
from fleet_rlm.sandbox.provider import Receiver

_SEND_LIMIT = struct.pack("ll", 1, 0)  # A frozen driver must not freeze the host. What is lost is sent again.


class OfflineSandbox:
    remote = False

    def __init__(self, id: str, folder: Path, jailed: Jailed, channel: socket.socket, receiver: Receiver) -> None:
        self.id = id
        self.isolation = jailed.isolation
        self._folder = folder
        self._jailed = jailed
        self._channel = channel
        self._sending = threading.Lock()
        self._deleting = threading.Lock()
        self._owner = os.getpid()
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_LIMIT)
        self._reader = threading.Thread(target=self._read, args=(receiver,), name="fleet-rlm-reader", daemon=True)
        self._reader.start()

    def send(self, lines: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._channel.sendall(lines)

    def reconnect(self) -> None:
        """A socket pair has nothing to reopen."""

    def put(self, name: str, chunks: Iterable[bytes], timeout: float) -> None:
        with open(self._open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb", buffering=0) as file:
            for chunk in chunks:
                try:
                    while chunk:
                        chunk = chunk[file.write(chunk) :]
                except OSError as error:
                    raise SandboxError(f"A file could not be put in the sandbox: {error}") from error

    def take(self, name: str, max_bytes: int, timeout: float) -> IO[bytes]:
        descriptor = self._open(name, os.O_RDONLY)
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > max_bytes:
            os.close(descriptor)
            raise SandboxError(f"The sandbox offered something other than a file of at most {max_bytes:,} bytes.")
        return open(descriptor, "rb")

    def delete(self) -> None:
        if os.getpid() != self._owner:  # A forked child leaves its parent's sandbox alone.
            return
        with self._deleting:
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)
            if threading.current_thread() is not self._reader:
                self._reader.join()
            self._jailed.kill()
            with self._sending:
                self._channel.close()

    def _open(self, name: str, flags: int) -> int:
        """The sandbox can replace anything beneath its folder with a link to a file of the host's, or with a FIFO."""
        try:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._folder / "transfer")
            transfer = os.open(self._folder / "transfer", os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=transfer)
            finally:
                os.close(transfer)
        except OSError as error:
            raise SandboxError(f"The sandbox's transfer folder cannot be used: {error}") from error

    def _read(self, receiver: Receiver) -> None:
        try:
            with contextlib.suppress(OSError):
                while data := self._channel.recv(65536):
                    receiver.feed(data)
        finally:
            receiver.end(SandboxLost(f"The sandbox is gone: its driver ended{self._last_words()}"))

    def _last_words(self) -> str:
        assert self._jailed.process.stderr
        with contextlib.suppress(OSError, ValueError):
            os.set_blocking(stderr := self._jailed.process.stderr.fileno(), False)
            if text := os.read(stderr, 65536)[-4000:].decode(errors="replace").strip():
                return f":\n{text}"
        return "."
