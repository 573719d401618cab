"""The supervisor's view of one worker: its pipes, its standby and the cell that it runs.

state       event               what follows
idle        run                 running
running     time-out or stop    stopping: the worker's process group gets SIGINT
stopping    a second passes     the group gets SIGKILL
running     the worker replies  idle; the standby is a cell behind, until the worker names a new one
any         the worker dies     with a standby: restoring. Without: lost, for good
restoring   the standby replies idle; the host learns what happened and which state it has

A standby or a fork may first move its variables to an heir, a fresh worker. A cell's clock waits meanwhile.
"""

from __future__ import annotations

import json
import os
import signal
from contextlib import suppress
from time import monotonic

from .folders import pipe_paths
from .mailbox import moving_paths
from .output import Output
from .poller import Poller
from .protocol import Lines
from .runner import OUT_OF_MEMORY
from .worker import WAKE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_GRACE_SECONDS = 1.0
_OUTPUT_DELAY_SECONDS = 0.02  # Joins quick prints into one frame.
NEVER = float("inf")


class Slot:
    def __init__(
        self,
        name: bytes,
        poller: Poller,
        to_host: Callable[[bytes], None],
        start_heir: Callable[[dict[str, bool]], None],
        output_bytes: int,
    ) -> None:
        self.pid = 0
        self._name = name
        self._poller = poller
        self._to_host = to_host
        self._start_heir = start_heir
        self._moving = False
        self._seconds = 0.0
        self._standby = 0
        self._cells_behind = 0
        self._untold_rollback = ""
        self._cell = b""
        self._next: tuple[bytes, bytes] | None = None
        self._submitted = False
        self._stopped_by = b""
        self._killed = False
        self._cell_crashed = False
        self._death = ""
        self._lost = False
        self._act_at = self._flush_at = NEVER
        self._lines = Lines()
        self._outputs = {"stdout": Output(output_bytes), "stderr": Output(output_bytes)}
        pipes = pipe_paths(name.decode())
        self._paths = [*pipes, *moving_paths(name.decode())]
        for path in pipes:
            os.mkfifo(path, 0o600)
        self._pipes = [os.open(path, os.O_RDWR | os.O_NONBLOCK) for path in pipes]
        self._down, self._up, stdout, stderr = self._pipes
        poller.watch(stdout, lambda data: self._on_output("stdout", data))
        poller.watch(stderr, lambda data: self._on_output("stderr", data))
        poller.watch(self._up, self._on_messages)

    def run(self, cell: bytes, body: bytes) -> None:
        if self._cell:  # That is from a host that went away in the middle of it.
            self._next = (cell, body)
            self.stop(self._cell, b"interrupt")
            return
        seconds, _, request = body.partition(b" ")
        self._cell, self._submitted, self._stopped_by = cell, False, b""
        if self._lost:
            self._end(b"lost", self._death)
        elif self._untold_rollback:
            self._end(b"crashed", f"{self._untold_rollback} This cell was not run.")
            self._untold_rollback = ""
        else:
            self.tell(b"run", cell, request)
            self._seconds = float(seconds)
            self._act_at = monotonic() + self._seconds
            self._ask_for_time()

    def tell(self, kind: bytes, id: bytes, body: bytes) -> None:
        self._poller.write(self._down, b"%b %b %b\n" % (kind, id, body))

    def stop(self, cell: bytes, reason: bytes) -> None:
        if cell == self._cell and not self._stopped_by and not self._cell_crashed:
            self._stopped_by = reason
            self.tell(b"stop", cell, b"")
            _signal_group(self.pid, signal.SIGINT)
            self._act_at = monotonic() + _GRACE_SECONDS

    def tick(self, now: float) -> float:
        """Do what is due, and say when more will be."""
        if self._next and not self._cell:
            waiting, self._next = self._next, None
            self.run(*waiting)
        if now >= self._flush_at:
            self._flush(last=False)
        if now >= self._act_at and not self._moving:
            if not self._stopped_by:
                self.stop(self._cell, b"timeout")
            else:
                self._act_at, self._killed = NEVER, True
                _signal_group(self.pid, signal.SIGKILL)
        return self._flush_at if self._moving or self._flush_at < self._act_at else self._act_at

    def on_exit(self, pid: int, status: int | None) -> None:
        if pid == self.pid or not self.pid:
            self._poller.drain(self._up)  # Its last words may end the cell, or name itself, a standby or an heir.
        if pid == self.pid:
            self._on_death("did not stop when interrupted, and was killed" if self._killed else _explain(status))
        elif pid == self._standby:
            self._standby = 0

    def close(self) -> None:
        _signal_group(self.pid, signal.SIGKILL)
        self._poller.drain(self._up)
        _signal_group(self._standby, signal.SIGKILL)
        for pipe in self._pipes:
            self._poller.forget(pipe)
            os.close(pipe)
        for path in self._paths:
            with suppress(OSError):
                os.unlink(path)

    def _on_death(self, how: str) -> None:
        _signal_group(self.pid, signal.SIGKILL)  # Its children.
        self._poller.forget(self._down)
        with suppress(BlockingIOError):
            while os.read(self._down, 65536):
                pass
        self._act_at, self._killed, self._death = NEVER, False, f"The Python process {how}."
        self.pid, self._standby, self._moving = self._standby, 0, False
        if not _signal_group(self.pid, WAKE):
            self._lost = True
            if self._cell:
                self._end(b"lost", self._death)
        self._cell_crashed = bool(self._cell)
        if self._cells_behind and not self._cell:  # The next cell would count on work that is gone.
            self._untold_rollback = f"{self._death} {_state_before(self._cells_behind)}"

    def _on_restored(self, losses: str) -> None:
        behind, self._cells_behind = self._cells_behind, 0
        state = _state_before(behind) if behind else "That was between cells; variables are as the last one left them."
        if self._cell_crashed:
            self._cell_crashed = False
            self._end(b"crashed", f"{self._death} {_state_before(behind)} {losses}".strip())
            if not self._submitted:
                return
            state = _state_before(behind + 1)
        # No error shows this, so the next cell's output does.
        self._on_output("stderr", f"[{self._death} {state} {losses}".strip().encode() + b"]\n")

    def _on_messages(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            try:
                self._on_message(*line.split(b" ", 2))
            except ValueError:  # A cell can write anything to any descriptor.
                continue

    def _on_message(self, kind: bytes, id: bytes = b"", body: bytes = b"") -> None:
        if kind == b"call" or (kind == b"submit" and id == self._cell):
            self._submitted |= kind == b"submit"
            if self._flush_at < NEVER:
                self._flush(last=False)
            self._to_host(b"%b %b %b %b" % (kind, self._name, id, body))
        elif kind == b"done" and id and id == self._cell and not self._killed:
            self._cells_behind += 1
            self._end(b"done", body)
        elif kind == b"standby":
            outdated, self._standby, self._cells_behind = self._standby, int(id), 0
            _signal_group(outdated, signal.SIGKILL)
        elif kind == b"up":
            self.pid = int(id)
        elif kind == b"restored":
            self._on_restored(json.loads(body))
        elif kind == b"moving":
            self._moving = True
            self._ask_for_time()
        elif kind == b"heir" and self._moving:
            self._start_heir({"checkpoints": id == b"True", "forked": body == b"True"})
        elif kind == b"settled" and self._moving:
            self._moving = False
            if self._act_at < NEVER:
                self._act_at = monotonic() + (_GRACE_SECONDS if self._stopped_by else self._seconds)

    def _ask_for_time(self) -> None:
        if self._moving and self._cell:
            self._to_host(b"moving %b %b " % (self._name, self._cell))

    def _end(self, kind: bytes, body: bytes | str) -> None:
        self._poller.drain(*self._pipes[2:])
        self._flush(last=True)
        text = json.dumps(body).encode() if isinstance(body, str) else body
        self._to_host(b"%b %b %b %b %b" % (kind, self._name, self._cell, self._stopped_by or b"-", text))
        self._cell, self._act_at = b"", NEVER

    def _on_output(self, stream: str, data: bytes) -> None:
        """Between cells, output waits for the next one."""
        self._outputs[stream].add(data)
        if self._cell and self._outputs[stream].waiting:
            self._flush_at = min(self._flush_at, monotonic() + _OUTPUT_DELAY_SECONDS)

    def _flush(self, *, last: bool) -> None:
        self._flush_at = NEVER
        for stream, output in self._outputs.items():
            for text in output.take(last=last):
                self._to_host(b"out %b %b %b" % (self._name, self._cell, f"{stream} {json.dumps(text)}".encode()))


def _signal_group(pid: int, number: int) -> bool:
    if pid <= 1:
        return False
    for send in (os.killpg, os.kill):  # A worker that has only just started has no group yet.
        with suppress(OSError, OverflowError):
            send(pid, number)
            return True
    return False


def _state_before(cells_ago: int) -> str:
    when = {0: "this cell", 1: "the previous cell"}.get(cells_ago, f"the previous {cells_ago} cells")
    return f"Variables are as they were before {when}; files on disk are not rolled back."


def _explain(status: int | None) -> str:
    if status is None:
        return "ended"
    code = os.waitstatus_to_exitcode(status)
    if code == OUT_OF_MEMORY:
        return "ran out of memory"
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), most likely because it ran out of memory (hold less, or raise memory_mib)"
    return f"crashed: {signal.strsignal(-code)} (signal {-code})"
