"""The host's end of `relay.py`. Each pipe has a thread, since Windows can neither select on one nor time it out."""

import contextlib
import itertools
import json
import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import IO, Protocol

from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.providers.command import relay
from fleet_rlm.providers.command.relay import DONE, FAILED, HEADER, LINES, PART, PART_BYTES, PUT, READY, TAKE
from fleet_rlm.providers.shipping import packed_driver
from fleet_rlm.sandbox.provider import SandboxRequest

_RELAY = Path(relay.__file__).read_text("utf-8").encode()
ARGV = ("python3", "-c", f"import sys; exec(sys.stdin.buffer.read({len(_RELAY)}))")
"""What the far end must run."""
_TAIL_BYTES = 2000
_QUEUED_FRAMES = 8
_PARTING_SECONDS = 5


class Process(Protocol):
    """`ARGV` running somewhere, as a `subprocess.Popen` with binary, buffered pipes gives it. `stderr` may be None."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def kill(self) -> None:
        """End it and its output. It may have ended already."""

    def wait(self) -> int:
        """Its exit status."""


@dataclass
class _Transfer:
    file: IO[bytes] | None = None
    room: int = 0
    is_over: bool = False
    problem: str = ""


class CommandSandbox:
    """A `Sandbox` behind one process. It ends when that process's stdin closes, so it ends with its host."""

    remote = True

    def __init__(self, process: Process, request: SandboxRequest, isolation: str, id: str | None = None) -> None:
        self.id = id or secrets.token_hex(6)
        self.isolation = isolation
        self._process = process
        self._receiver = request.receiver
        self._host_pid = os.getpid()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._transfers: dict[int, _Transfer] = {}
        self._numbers = itertools.count(1)
        self._is_gone = False
        self._tail = b""
        driver = packed_driver()
        self._outbox.put(_RELAY + json.dumps([driver.argv[1:], request.spec.env]).encode() + b"\n")
        self.send(driver.stdin)
        self._writer, self._stderr_reader = _started(self._write), _started(self._read_stderr)
        self._reader = _started(self._read)

    def send(self, lines: bytes) -> None:
        self._post(LINES, 0, lines)

    def reconnect(self) -> None:
        """A pipe loses nothing, so there is nothing to open afresh."""

    def put(self, name: str, chunks: Iterable[bytes], timeout: float, *, on_progress: object = None) -> None:
        deadline, transfer = monotonic() + timeout, _Transfer()
        with self._open(transfer, name, "put in") as number:
            self._post(PUT, number, name.encode())
            for chunk in chunks:
                for start in range(0, len(chunk), PART_BYTES):
                    self._wait(transfer, lambda: self._outbox.qsize() < _QUEUED_FRAMES, deadline)
                    self._post(PART, number, chunk[start : start + PART_BYTES])
            self._post(DONE, number)
            self._wait(transfer, lambda: transfer.is_over, deadline)

    def take(self, name: str, max_bytes: int, timeout: float) -> IO[bytes]:
        with contextlib.ExitStack() as undo:
            file = undo.enter_context(tempfile.TemporaryFile())
            transfer = _Transfer(file, max_bytes)
            with self._open(transfer, name, "taken from") as number:
                self._post(TAKE, number, json.dumps([name, max_bytes]).encode())
                self._wait(transfer, lambda: transfer.is_over, monotonic() + timeout)
            file.seek(0)
            undo.pop_all()
            return file

    def delete(self) -> None:
        if os.getpid() != self._host_pid:
            return  # A fork of the host shares the pipes.
        self._stop()
        if threading.current_thread() is not self._reader:
            self._reader.join(_PARTING_SECONDS)
        self._process.kill()

    def why_gone(self, status: int) -> str:
        """What to tell the user when the process has ended by itself."""
        return f"its command ended with status {status}"

    def _post(self, kind: bytes, number: int, body: bytes = b"") -> None:
        if not self._is_gone:
            self._outbox.put(HEADER.pack(kind, number, len(body)) + body)

    @contextlib.contextmanager
    def _open(self, transfer: _Transfer, name: str, verb: str) -> Iterator[int]:
        if "/" in name:
            raise SandboxError(f"A file could not be {verb} the sandbox: {name!r} is not a plain name")
        number = next(self._numbers)
        self._transfers[number] = transfer
        try:
            yield number
        except OSError as error:
            raise SandboxError(f"A file could not be {verb} the sandbox: {error}") from error
        finally:
            with self._changed:
                del self._transfers[number]
            if not transfer.is_over:
                self._post(FAILED, number)

    def _wait(self, transfer: _Transfer, is_ready: Callable[[], bool], deadline: float) -> None:
        with self._changed:
            seconds = min(deadline - monotonic(), threading.TIMEOUT_MAX)
            in_time = self._changed.wait_for(lambda: self._is_gone or transfer.problem or is_ready(), seconds)
        if self._is_gone:
            raise SandboxLost(f"The sandbox {self.id} is gone")
        if transfer.problem or not in_time or seconds < 0:
            raise OSError(transfer.problem or "it took too long")

    def _stop(self) -> bool:
        """Close stdin and wake whoever waits. True the first time."""
        with self._changed:
            was_running, self._is_gone = not self._is_gone, True
            self._changed.notify_all()
        self._outbox.put(None)
        return was_running

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as stdin:  # The reader reports the end.
            while frame := self._outbox.get():
                stdin.write(frame)
                stdin.flush()
                with self._changed:
                    self._changed.notify_all()

    def _read_stderr(self) -> None:
        if stderr := self._process.stderr:
            with contextlib.suppress(OSError), stderr:
                while line := stderr.readline(_TAIL_BYTES):
                    self._tail = (self._tail + line)[-_TAIL_BYTES:]

    def _read(self) -> None:
        assert self._process.stdout
        problem = ""
        try:
            with self._process.stdout as stdout:
                self._read_frames(stdout)
        except Exception as error:
            problem = f"its output could not be handled ({error!r})"
            self._process.kill()
        is_unexpected = self._stop()
        killer = threading.Timer(_PARTING_SECONDS, self._process.kill)
        killer.daemon = True
        with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
            killer.start()
        status = self._process.wait()
        killer.cancel()
        self._stderr_reader.join(1)
        self._writer.join(1)
        if is_unexpected:
            why, tail = problem or self.why_gone(status), self._tail.decode(errors="replace")
            self._receiver.end(SandboxLost(f"The sandbox {self.id} is gone: {why}.\n{tail}".strip()))

    def _read_frames(self, stdout: IO[bytes]) -> None:
        while (line := stdout.readline(_TAIL_BYTES)) and not line.endswith(READY):  # A login may print a banner.
            self._tail = (self._tail + line)[-_TAIL_BYTES:]
        while len(header := stdout.read(HEADER.size)) == HEADER.size:
            kind, number, size = HEADER.unpack(header)
            if size > PART_BYTES or kind not in (LINES, PART, DONE, FAILED):
                raise ValueError("it is not what the relay writes")
            body = stdout.read(size)
            if kind == LINES:
                self._receiver.feed(body)
            else:
                self._on_transfer(kind, number, body)

    def _on_transfer(self, kind: bytes, number: int, body: bytes) -> None:
        with self._changed:
            transfer = self._transfers.get(number)
            if not transfer or transfer.is_over or transfer.problem:
                return
            if kind == DONE:
                transfer.is_over = True
            elif kind == FAILED:
                transfer.problem = body[:_TAIL_BYTES].decode(errors="replace") or "no reason was given"
            elif transfer.file and len(body) <= transfer.room:
                transfer.room -= transfer.file.write(body)
                self._receiver.feed(b"")  # The driver's answers may be behind this file.
            else:
                transfer.problem = "it is larger than allowed"
            self._changed.notify_all()


def _started(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="fleet-rlm-command", daemon=True)
    thread.start()
    return thread
