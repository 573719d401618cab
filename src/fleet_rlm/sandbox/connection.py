"""The host's end of the protocol: each message once and in order, and noticing when the driver falls silent."""

import secrets
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Protocol, TypeVar

from fleet_rlm.driver.protocol import Lines, Link, parse_frame
from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.forks import tell_of_forks
from fleet_rlm.sandbox.provider import Sandbox
from fleet_rlm.sandbox.spec import Limits

T = TypeVar("T")

_BEAT_SECONDS = 3.0
_BEATS_BEFORE_RECONNECT = 3
_STRAY_BYTES = 1000
_INHERITED = (
    "This sandbox belongs to the process that started it, and this one is a fork of that. "
    "Start a new one here, or give worker processes a factory or a SandboxPool."
)


class Listener(Protocol):
    """Receives the messages of one worker."""

    def on_message(self, kind: str, id: str, body: str) -> None:
        """Called on the thread that reads, so it must not wait. A ValueError means that the driver broke the rules."""

    def on_end(self, error: SandboxError) -> None:
        """No more messages will come."""


class Connection:
    """The `Receiver` of one sandbox. It routes messages to a listener for each worker."""

    def __init__(self, limits: Limits) -> None:
        self.error: SandboxError | None = None
        self.limits = limits
        self._send_lines: Callable[[bytes], None] = lambda _: None
        self._reconnect: Callable[[], None] = lambda: None
        self._listeners: dict[str, Listener] = {}
        self._lock = threading.RLock()
        self._lines = Lines()
        self._link = Link(secrets.token_hex(4).encode())
        self._stray = b""
        self._gap_at = -1
        self._beat = min(_BEAT_SECONDS, limits.outage_seconds / 10)
        self._last_beat = 0.0
        self._missed_beats = 0
        self.is_inherited = False
        tell_of_forks(self)

    def bind(self, sandbox: Sandbox) -> None:
        """Send through this sandbox from now on."""
        self._send_lines, self._reconnect = sandbox.send, sandbox.reconnect

    def listen(self, worker: str, listener: Listener) -> None:
        """Route this worker's messages to `listener`."""
        self._listeners[worker] = listener

    def forget(self, worker: str) -> None:
        """Drop this worker's messages from now on."""
        self._listeners.pop(worker, None)

    def check(self) -> None:
        """Raise why the connection has ended, if it has."""
        if self.error:
            raise type(self.error)(str(self.error)) from self.error.__cause__

    def check_owner(self) -> None:
        """Raise in a process that has only inherited it by a fork."""
        if self.is_inherited:
            self.check()

    def frame(self, message: str) -> bytes:
        """The next message as a line, for the caller to deliver. If it is lost, it is repeated like any other."""
        with self._lock:
            return self._link.send(message.encode())

    def send(self, *messages: str) -> None:
        """Send messages in one write. After the end, they are dropped."""
        if self.error:
            return
        with self._lock:
            lines = b"".join([self._link.send(message.encode()) for message in messages])
        if self._link.backlog > 4096 + 2 * self.limits.tool_calls:
            self.end(SandboxLost("The sandbox broke the protocol: it does not acknowledge what it is sent."))
        else:
            self._send_lines(lines)

    def wait(self, events: SimpleQueue[T], deadline: float) -> T:
        """The next event, checking the driver's pulse meanwhile. An ended connection puts an event in each queue."""
        while True:
            try:
                return events.get(timeout=self._beat)
            except Empty:
                self.check()
                if monotonic() > deadline:
                    self._give_up("did not finish in time, and could not be stopped")
                else:
                    self._check_pulse()

    def feed(self, data: bytes) -> None:
        """Take bytes from the sandbox, in pieces of any size."""
        if not data:  # A replay is under way. The answer is behind it, and a new stream would only begin it again.
            self._missed_beats = 0
        for line in self._lines.feed(data):
            if self.error:
                return
            if (frame := parse_frame(line)) is None:
                self._stray = (self._stray + b"\n" + line)[-_STRAY_BYTES:]
                continue
            self._missed_beats = 0  # An earlier host's frames too, which come first after attaching.
            if frame[0] == self._link.epoch:
                self._on_frame(*frame[1:])

    def resync(self) -> None:
        """Tell the driver what has arrived, and repeat what it has not acknowledged."""
        with self._lock:
            lines = self._link.sync()
        if not self.error:
            self._send_lines(lines)

    def end(self, error: SandboxError) -> None:
        """End the connection, and tell the listeners. Only the first error counts."""
        with self._lock:
            if self.error:
                return
            self.error = error
        for listener in list(self._listeners.values()):
            listener.on_end(error)

    def _leave_to_parent(self) -> None:
        """One frame from a second process would put the parent's own out of step."""
        self.error, self.is_inherited, self._lock = SandboxError(_INHERITED), True, threading.RLock()

    def _on_frame(self, number: int, acknowledged: int, message: bytes) -> None:
        with self._lock:
            messages = self._link.accept(number, acknowledged, message)
        try:
            for accepted in messages:
                kind, worker, id, body = accepted.decode("ascii").split(" ", 3)
                if listener := self._listeners.get(worker):
                    listener.on_message(kind, id, body)
        except ValueError as error:
            self.end(SandboxLost(f"The sandbox broke the protocol: {str(error)[:200]}."))
        if self._link.has_gap and self._gap_at != self._link.received:
            self._gap_at = self._link.received
            self.resync()

    def _check_pulse(self) -> None:
        with self._lock:
            if monotonic() - self._last_beat < self._beat * 0.9:  # Another waiting thread has just done this.
                return
            self._last_beat = monotonic()
            # Beats are counted, not seconds, so that a host that was suspended does not blame the sandbox.
            self._missed_beats += 1
        if self._missed_beats * self._beat > self.limits.outage_seconds:
            self._give_up(f"has not answered for {self.limits.outage_seconds:g} s (Limits.outage_seconds)")
            return
        if self._missed_beats % _BEATS_BEFORE_RECONNECT == 0:
            self._reconnect()
        self.resync()

    def _give_up(self, why: str) -> None:
        printed = f" It printed: {self._stray.strip().decode(errors='replace')!r}" if self._stray else ""
        self.end(SandboxLost(f"The sandbox is gone: its driver {why}.{printed}"))
