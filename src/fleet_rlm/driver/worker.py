"""The life of the process that holds the variables: its pipes, its standby and its forks."""

from __future__ import annotations

import builtins
import fcntl
import functools
import io
import json
import os
import signal
import sys
from contextlib import suppress

from .cells import share_sources
from .checkpoint import Checkpoint, listed
from .folders import folder, note_working_folder, pipe_paths
from .imports import when_imported
from .interrupts import Interrupts
from .libc import flush_c_streams
from .mailbox import Mailbox
from .runner import Runner
from .transfer import Transfer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

WAKE = signal.SIGUSR1
_STOP_SHARING = signal.SIGURG  # One that comes too late is ignored.
_MOVED = (
    "so the variables were moved to a new process. Modules were imported again, "
    "which reset their settings and what they held, such as a default connection's tables."
)
_NOT_MOVED = "and the variables could not be moved to a new process. Calls that need those threads will hang."


class Worker:
    def __init__(self, limits: dict[str, int], checkpoints: bool) -> None:
        self._checkpoints = checkpoints
        self._standby = 0
        self._checkpoint: Checkpoint | None = None
        self._mailbox = Mailbox()
        self._transfer = Transfer(limits["value_bytes"], limits["value_depth"])
        self._interrupts = Interrupts(self._mailbox)
        self._interrupts.guard_handlers()
        self._runner = Runner(self._mailbox, self._transfer, self._interrupts, limits)
        self._own_builtins = dict(vars(builtins))
        os.chdir(folder("workspace"))
        os.environ["ARTIFACTS_PATH"] = folder("artifacts")
        when_imported("matplotlib.figure", _note_saves)
        when_imported("dspy.primitives.sandbox_guest", _keep_frames)
        when_imported("linecache", share_sources)
        when_imported("multiprocessing.context", _default_to_fork)
        when_imported("joblib.externals.loky.reusable_executor", _start_afresh_in_copies)
        self._watch_flock()

    def serve(self, name: str, heir: dict[str, bool] | None = None) -> NoReturn:
        """An `heir` takes over from a copy that cannot go on, once it has loaded that copy's variables."""
        self._connect(name)
        if heir:
            from .moving import unpack

            self._report(unpack(name, self._runner, self._announce), forked=heir["forked"])
        else:
            self._announce()
        while True:
            while self._checkpoints and not self._leave_standby():
                pass
            if self._standby and self._mailbox.is_idle():
                self._rehearse()
            streams = self._new_streams()  # before the wait, so that the cell does not pay for them
            request = self._transfer.read(self._mailbox.next_request())
            if "fork" not in request:
                self._reset_streams(streams)
                self._interrupts.listen()  # An earlier cell may have replaced the handler.
                self._finish(self._runner.run(request, has_standby=bool(self._standby)))
            elif outcome := self._fork(request["fork"]):
                self._finish(outcome)

    def _connect(self, name: str) -> None:
        self._mailbox.worker = name
        self._interrupts.listen()
        for descriptor in self._mailbox.descriptors:
            os.close(descriptor)
        incoming, *outgoing = pipe_paths(name)
        self._become_worker([os.open(incoming, os.O_RDONLY), *(os.open(path, os.O_WRONLY) for path in outgoing)])
        self._reset_streams(self._new_streams())

    def _announce(self) -> None:
        os.setpgid(0, 0)
        self._mailbox.send("up", str(self._mailbox.pid))

    def _become_worker(self, descriptors: list[int]) -> None:
        self._mailbox.take_over(descriptors)
        self._standby = 0
        _offer_to_oom_killer(1000)

    def _leave_standby(self) -> bool:
        """Fork a paused copy. True in the worker; False in the copy, if it ever has to take over."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [WAKE, _STOP_SHARING])
        try:
            checkpoint = Checkpoint(self._mailbox.descriptors)
            if pid := checkpoint.fork():
                os.setpgid(pid, pid)
                self._mailbox.send("standby", str(pid))
                outdated, self._standby, self._checkpoint = self._standby, pid, checkpoint
                _end_child(outdated)
                return True
        except Exception:
            return True  # The cell runs all the same; if it crashes, the error says which state is left, if any.
        else:
            _offer_to_oom_killer(500)
            while signal.sigwait([WAKE, _STOP_SHARING]) != WAKE:
                checkpoint.stop_sharing()
            self._become_worker(self._mailbox.descriptors)
            self._restore(checkpoint, forked=False)
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _watch_flock(self) -> None:
        """An `flock` lasts until the last close, so the standby must let go of a file that a cell locks."""
        real = fcntl.flock

        @functools.wraps(real)
        def flock(file: Any, operation: int, /) -> None:
            real(file, operation)
            if self._standby and self._checkpoint and self._checkpoint.may_share(file):
                with suppress(OSError):
                    os.kill(self._standby, _STOP_SHARING)

        fcntl.flock = flock

    def _rehearse(self) -> None:
        """After a fork, the first write to a page copies it. Copy a cell's usual pages while the model thinks."""
        with suppress(Exception):
            self._interrupts.listen()
            self._runner.rehearse()

    def _fork(self, name: str) -> dict[str, Any] | None:
        """Start the worker `name` as a copy of this one. Returns the outcome here, and None in the copy."""
        try:
            checkpoint = Checkpoint(self._mailbox.descriptors)
            if pid := checkpoint.fork():
                if os.waitpid(pid, 0)[1]:
                    raise OSError("the copy could not be started")
                return {"text": ""}
        except OSError as error:
            return {"error": f"The interpreter could not be forked: {error}"}
        # Forking twice makes the supervisor the copy's parent.
        try:
            reading, writing = os.pipe()
            if os.fork():
                # Until it is announced, the copy ends with the original's group, and the supervisor would not notice.
                os.close(writing)
                os._exit(0 if os.read(reading, 1) else 1)
            self._connect(name)
            self._announce()
            os.write(writing, b".")
        except OSError:
            os._exit(1)
        os.close(reading)
        os.close(writing)
        self._restore(checkpoint, forked=True)
        return None

    def _restore(self, checkpoint: Checkpoint, *, forked: bool) -> None:
        """In a copy. It goes on itself, unless a library would wait there for threads that it lacks."""
        if not checkpoint.broken_libraries:
            self._report(checkpoint.restore(forked=forked), forked=forked)
            return
        self._mailbox.send("moving", "-")
        why = f"{checkpoint.restore(forked=forked)} The threads of {listed(checkpoint.broken_libraries)} were lost"
        why = why.lstrip()
        ask_for_heir = functools.partial(self._mailbox.send, "heir", str(self._checkpoints), str(forked))
        with suppress(Exception):
            from .moving import move

            if move(self._mailbox.worker, self._runner, self._own_builtins, ask_for_heir, f"{why}, {_MOVED}"):
                os._exit(0)
        self._report(f"{why}, {_NOT_MOVED}", forked=forked)

    def _report(self, losses: str, *, forked: bool) -> None:
        self._mailbox.send("settled", "-")
        if not forked:
            self._mailbox.send("restored", "-", json.dumps(losses))
        elif losses:
            self._mailbox.notify(f"This interpreter is a fork. {losses}")

    def _finish(self, outcome: dict[str, Any]) -> None:
        self._interrupts.allowed = False  # A cell's handler may have raised just as the runner was saying so.
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        flush_c_streams()
        note_working_folder(self._mailbox.worker)
        cell, self._mailbox.cell = self._mailbox.cell, ""
        self._mailbox.send("done", cell, self._transfer.write(outcome, trusted=True))

    def _new_streams(self) -> list[io.TextIOWrapper]:
        """Nothing is buffered, so a crash loses no output."""
        self._reset_descriptors()
        files = io.FileIO(1, "w", closefd=False), io.FileIO(2, "w", closefd=False)
        return [io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True) for file in files]

    def _reset_streams(self, streams: list[io.TextIOWrapper]) -> None:
        """Undo what an earlier cell may have closed or redirected."""
        self._reset_descriptors()
        sys.stdout, sys.stderr = streams

    def _reset_descriptors(self) -> None:
        os.dup2(self._mailbox.descriptors[2], 1)
        os.dup2(self._mailbox.descriptors[3], 2)


def _note_saves(module: Any) -> None:
    from .media import note_saves

    note_saves(module)


def _keep_frames(guest: Any) -> None:
    """Once a cell imports DSPy, that wraps `SUBMIT` and the tools, and would make text of a frame given to them."""
    import copy

    from .tables import frame_name

    if not (bind := getattr(guest, "bind", None)):  # Another version than the host's, which does not use it.
        return

    def bind_with_frames(namespace: dict[str, Any]) -> None:
        wire = namespace["__dspy_values"]
        twin = namespace["__dspy_values"] = copy.copy(wire)
        twin.encode = lambda value: value if frame_name(type(value)) else type(wire).encode(twin, value)
        try:
            bind(namespace)
        finally:
            namespace["__dspy_values"] = wire

    guest.bind = bind_with_frames


def _default_to_fork(context: Any) -> None:
    """Python 3.14 defaults to `forkserver`, and macOS to `spawn`. Neither can find the functions that cells define."""
    # Not `set_start_method`, which can be called only once: that is left to the cells.
    context._default_context._default_context = context._concrete_contexts["fork"]


def _start_afresh_in_copies(loky: Any) -> None:
    """joblib keeps its pool for the next call, and a copy has neither that pool's threads nor its pipes."""
    abandoned = []  # Were it collected, it would tell the original's pool to shut down.

    def abandon() -> None:
        abandoned.append(loky._executor)
        loky._executor = None

    os.register_at_fork(after_in_child=abandon)


def _end_child(pid: int) -> None:
    if pid:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)  # Or a cell's `os.wait()` would get it.


def _offer_to_oom_killer(score: int) -> None:
    """When the machine runs out of memory, the kernel should pick the worker and spare its standby."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"%d" % score)
