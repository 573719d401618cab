"""Starting a warden as a copy of a process that has done the imports, which are most of a start."""

import atexit
import contextlib
import os
import signal
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from fleet_rlm.forks import tell_of_forks

Start = Callable[[socket.socket], subprocess.Popen[bytes]]


class Forked:
    """A child of this process, with as much of `Popen` as a sandbox needs."""

    stdin = stdout = stderr = None

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._status: int | None = None
        self._reaping = threading.Lock()

    def terminate(self) -> None:
        self._reap(os.WNOHANG)  # If the program has reaped it, the id may now be another process's.
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self._status is None:
                os.kill(self._pid, signal.SIGTERM)

    def wait(self, timeout: float | None = None) -> int:
        deadline = time.monotonic() + (timeout or 0)
        while (status := self._reap(0 if timeout is None else os.WNOHANG)) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("warden", timeout or 0)
            time.sleep(0.005)
        return status

    def _reap(self, options: int) -> int | None:
        with self._reaping:
            if self._status is None:
                try:
                    pid, status = os.waitpid(self._pid, options)
                except ChildProcessError:  # The program reaps its own children.
                    pid, status = self._pid, 0
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            return self._status


class _Server:
    """There is one at a time, and only for a process that starts the same kind of sandbox again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kind: object = None
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        tell_of_forks(self)
        atexit.register(self.stop)

    def request(self, kind: object, start: Start, descriptors: Sequence[int]) -> bool:
        """Ask for a copy with these three streams and this socket. False if the caller must start one by itself."""
        with self._lock:
            if kind != self._kind or (self._running and self._running[0].poll() is not None):
                self.stop()
                self._kind = kind
                return False
            if not self._running:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self._running = start(theirs), ours
            socket.send_fds(self._running[1], [b"."], descriptors)
            return True

    def stop(self) -> None:
        if self._running:
            (process, requests), self._running = self._running, None
            requests.close()
            process.wait()

    def _leave_to_parent(self) -> None:
        self._lock, self._kind = threading.Lock(), None
        self.stop()


SERVER = _Server()


def forked(host_end: socket.socket) -> Forked:
    """The copy that was asked for. It starts by sending its id."""
    try:
        reply = host_end.recv(4, socket.MSG_WAITALL)
    except (TimeoutError, KeyboardInterrupt):  # It will come all the same, and would be left a zombie.
        threading.Thread(target=_discard, args=[host_end.dup()], name="fleet-rlm-discard", daemon=True).start()
        raise
    if len(reply) < 4:
        raise EOFError("the fork server ended")
    return Forked(*struct.unpack("i", reply))


def _discard(host_end: socket.socket) -> None:
    with host_end, contextlib.suppress(OSError, EOFError):
        host_end.setblocking(True)
        copy = forked(host_end)
        copy.terminate()
        copy.wait()
