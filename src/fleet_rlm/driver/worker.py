"""The process that holds the variables and runs the cells."""

from __future__ import annotations

import builtins
import functools
import io
import itertools
import json
import os
import signal
import sys
import threading
from contextlib import suppress

from .cells import clip, compile_cell, describe_error, exit_with, new_namespace
from .checkpoint import Checkpoint
from .folders import folder, pipe_paths
from .helpers import HELPERS
from .libc import flush_c_streams
from .mailbox import Mailbox
from .transfer import Transfer
from .values import TransferError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .values import Packed

WAKE = signal.SIGUSR1
OUT_OF_MEMORY = 212
_HEADROOM_BYTES = 16 * 2**20


class Submitted(BaseException):
    """Ends a cell at `SUBMIT`."""


class Worker:
    def __init__(self, limits: dict[str, int], checkpoints: bool) -> None:
        self._limits = limits
        self._checkpoints = checkpoints
        self._transfer = Transfer(limits["value_bytes"], limits["value_depth"])
        self._namespace = new_namespace()
        self._inputs: dict[str, Packed] = {}
        self._stubs: dict[str, Callable[..., Any]] = {}
        self._fields: list[str] = []
        self._cell = ""
        self._interrupted_cell = ""
        self._cell_count = 0
        self._value: object = None
        self._call_ids = itertools.count()
        self._submitted = False
        self._interruptible = False
        self._signalled = False
        self._descriptors: list[int] = []
        self._standby = 0
        self._earlier_threads: list[threading.Thread] = []
        vars(builtins).update(HELPERS, exit=sys.exit, quit=sys.exit)
        os.chdir(folder("workspace"))
        folder("artifacts")
        sys.path.append(os.getcwd())  # Last, so that a repo's `types.py` cannot break the standard library.

    def serve(self, name: str) -> NoReturn:
        self._connect(name)
        while True:
            while self._checkpoints and not self._leave_standby():
                pass
            self._cell, wire = self._mailbox.next_request()
            request = self._transfer.read(wire)
            if "fork" not in request:
                self._finish(self._run_with_media(request) if request.get("want_media") else self._run(request))
            elif outcome := self._fork(request["fork"]):
                self._finish(outcome)

    def _connect(self, name: str) -> None:
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, self._on_interrupt)
        for descriptor in self._descriptors:
            os.close(descriptor)
        incoming, *outgoing = pipe_paths(name)
        self._descriptors = [os.open(incoming, os.O_RDONLY), *(os.open(path, os.O_WRONLY) for path in outgoing)]
        self._reset_streams()
        self._become_worker()
        self._mailbox.send("up", str(self._pid))

    def _become_worker(self) -> None:
        self._pid = os.getpid()
        self._mailbox = Mailbox(*self._descriptors[:2])
        self._standby = 0
        _offer_to_oom_killer(1000)

    def _leave_standby(self) -> bool:
        """Fork a paused copy. True in the worker; False in the copy, if it ever has to take over."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [WAKE])
        try:
            checkpoint = Checkpoint(self._descriptors)
            if pid := os.fork():
                os.setpgid(pid, pid)
                self._mailbox.send("standby", str(pid))
                outdated, self._standby = self._standby, pid
                _end_child(outdated)
                return True
        except Exception:
            return True  # The cell runs all the same; if it crashes, the error says which state is left, if any.
        else:
            checkpoint.let_go()
            _offer_to_oom_killer(500)
            signal.sigwait([WAKE])
            self._become_worker()
            self._mailbox.send("restored", "-", json.dumps(checkpoint.restore()))
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _fork(self, name: str) -> dict[str, Any] | None:
        """Start the worker `name` as a copy of this one. Returns the outcome here, and None in the copy."""
        try:
            checkpoint = Checkpoint(self._descriptors)
            if pid := os.fork():
                if os.waitpid(pid, 0)[1]:
                    raise OSError("the copy could not be started")
                return {"text": ""}
        except OSError as error:
            return {"error": f"The interpreter could not be forked: {error}"}
        # Forking twice makes the supervisor the copy's parent.
        try:
            if os.fork():
                os._exit(0)
        except OSError:
            os._exit(1)
        checkpoint.let_go()
        self._connect(name)
        self._cell = ""
        if losses := checkpoint.restore():
            print(f"[This interpreter is a fork. {losses}]", file=sys.stderr)
        return None

    def _run_with_media(self, request: dict[str, Any]) -> dict[str, Any]:
        from . import media

        before = media.survey_artifacts()
        outcome = self._run(request)
        made = [media.take_figures(self._value), media.new_artifacts(before, self._limits["artifact_bytes"])]
        return outcome | {"media": self._transfer.write(made, trusted=True)} if any(made) else outcome

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        self._reset_streams()
        signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            self._bind(request)
        except (OSError, ValueError, MemoryError, ImportError) as error:
            return {"error": f"The cell's variables could not be loaded: {error!r}", "unbound": ""}
        self._cell_count += 1
        try:
            statements, last = compile_cell(request["code"], f"<cell {self._cell_count}>")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            return {"error": describe_error(error), "syntax": ""}
        self._earlier_threads = threading.enumerate()
        self._submitted = False
        try:
            try:
                self._allow_interrupts()
                exec(_compile_prelude(request.get("prelude", "")), self._namespace)
                exec(statements, self._namespace)
                return self._present(eval(last, self._namespace) if last else None, request)
            finally:
                self._interruptible = False
                if os.getpid() != self._pid:  # The cell forked, and this is its child.
                    exit_with(sys.exc_info()[1])
        except Submitted:
            return {"text": ""}
        except BaseException as error:
            if self._standby:
                self._prefer_standby(error)
            if isinstance(error, KeyboardInterrupt) and (names := [t.name for t in threading.enumerate()[1:21]]):
                os.write(self._descriptors[3], f"[Threads that are still running: {', '.join(names)}]\n".encode())
            return {"error": describe_error(error)}

    def _prefer_standby(self, error: BaseException) -> None:
        """Do not carry on from a state in which the next cell could not work."""
        if isinstance(error, MemoryError):
            try:
                bytes(_HEADROOM_BYTES)
            except MemoryError:
                os._exit(OUT_OF_MEMORY)
        if isinstance(error, KeyboardInterrupt):
            self._mailbox.catch_up()
            if self._mailbox.stopped_cell == self._cell:
                # A stopped cell's threads must stop too. If they do not, the supervisor kills this process.
                for thread in set(threading.enumerate()).difference(self._earlier_threads):
                    with suppress(RuntimeError, AssertionError):
                        thread.join()

    def _present(self, value: object, request: dict[str, Any]) -> dict[str, Any]:
        self._value = value
        text = (
            ""
            if value is None or not request.get("want_text", True)
            else value
            if isinstance(value, str)
            else repr(value)
        )
        outcome: dict[str, Any] = {"text": clip(text, self._limits["output_bytes"])}
        if request.get("want_value"):
            try:
                outcome["value"] = self._transfer.write(value)
            except TransferError as error:
                outcome["no_value"] = str(error)
        return outcome

    def _finish(self, outcome: dict[str, Any]) -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        flush_c_streams()
        cell, self._cell, self._value = self._cell, "", None
        self._mailbox.send("done", cell, self._transfer.write(outcome, trusted=True))

    def _reset_streams(self) -> None:
        """Undo what an earlier cell may have closed or redirected. Nothing is buffered, so a crash loses no output."""
        for number, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(self._descriptors[number + 1], number)
            file = io.FileIO(number, "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True))

    def _bind(self, request: dict[str, Any]) -> None:
        if setup := request.get("setup"):
            for name in self._stubs.keys() - setup["tools"]:
                self._namespace.pop(name, None)
            self._stubs = {name: self._stub(name) for name in setup["tools"]}
            self._fields = setup["fields"]
            vars(builtins).update({name: self._stub(name) for name in setup["helpers"]})
        vars(builtins).update(request.get("constants", ()))
        self._namespace.update(self._stubs, SUBMIT=self.SUBMIT)
        if variables := request.get("variables"):
            # None stands for "the same as last time". What has changed is let go of before its successor is loaded.
            self._inputs = {name: self._inputs[name] for name, wire in variables.items() if wire is None}
            for name, wire in variables.items():
                self._namespace.pop(name, None)
                if wire is not None:
                    self._inputs[name] = self._transfer.load(wire)
                self._namespace[name] = self._inputs[name].unpack(self._transfer.max_depth)

    def _on_interrupt(self, *_: object) -> None:
        if not self._interruptible:
            self._signalled = True
        elif self._interrupted_cell != self._cell:
            raise KeyboardInterrupt

    def _allow_interrupts(self) -> None:
        """Act on a stop that came meanwhile. Its signal must not then interrupt the cell's clean-up as well."""
        if self._signalled:
            self._signalled = False
            self._mailbox.catch_up()
        stopped = self._mailbox.stopped_cell == self._cell != self._interrupted_cell
        if stopped:
            self._interrupted_cell = self._cell
        self._interruptible = True
        if stopped:
            raise KeyboardInterrupt

    def _uninterrupted(self, exchange: Callable[..., Any], *arguments: str) -> Any:
        """An interrupt must not tear a message. A stop ends the wait for a reply by itself."""
        if os.getpid() != self._pid:
            raise RuntimeError("SUBMIT and host tools cannot be called from a child process. Use threads instead.")
        if threading.current_thread() is not threading.main_thread() or not self._interruptible:
            return exchange(*arguments)
        self._interruptible = False
        try:
            return exchange(*arguments)
        finally:
            self._allow_interrupts()

    def _stub(self, name: str) -> Callable[..., Any]:
        def tool(*args: Any, **kwargs: Any) -> Any:
            # With the process in it, an id is never used again after a rollback.
            call_id = f"{self._pid}.{next(self._call_ids)}"
            wire = self._transfer.write([name, list(args), kwargs])
            if not (reply := self._uninterrupted(self._mailbox.call, call_id, wire, self._cell)):
                raise KeyboardInterrupt
            error_type, value = self._transfer.read(reply)
            if error_type:
                raise _tool_error(error_type)(value)
            return value

        tool.__name__ = tool.__qualname__ = name
        return tool

    def SUBMIT(self, /, *values: Any, **fields: Any) -> NoReturn:
        """Hand the final output to the host, and end the cell."""
        thread = threading.current_thread()
        if thread is not threading.main_thread() and (thread in self._earlier_threads or not self._cell):
            raise RuntimeError("SUBMIT cannot be called from a thread that an earlier cell started.")
        if not self._submitted:
            names = self._fields or ["output"]
            usage = f"Use SUBMIT({', '.join(self._fields) or 'name=value, ...'})."
            if len(values) > len(names):
                raise TypeError(f"SUBMIT got {len(values)} positional values but takes {len(names)}. {usage}")
            if twice := fields.keys() & names[: len(values)]:
                raise TypeError(f"SUBMIT got two values for {', '.join(sorted(twice))}. {usage}")
            fields = dict(zip(names, values, strict=False)) | fields
            if missing := [name for name in self._fields if name not in fields]:
                raise TypeError(f"SUBMIT is missing {', '.join(missing)}. {usage}")
            # Sent at once, so that it stands whatever the cell does next.
            self._uninterrupted(self._mailbox.send, "submit", self._cell or "-", self._transfer.write(fields))
            self._submitted = True
        raise Submitted


@functools.cache
def _compile_prelude(source: str) -> Any:
    return compile(source, "<prelude>", "exec")


@functools.cache
def _tool_error(builtin_name: str) -> type[Exception]:
    """DSPy's interpreters raise RuntimeError for a tool's failure, and people expect its own type. This is both."""
    members = {"__module__": "builtins", "__str__": Exception.__str__, "__reduce__": lambda e: (RuntimeError, e.args)}
    try:
        both = type("ToolError", (getattr(builtins, builtin_name), RuntimeError), members)
        both("")
    except (TypeError, AttributeError):
        return type("ToolError", (RuntimeError,), members)
    return both


def _end_child(pid: int) -> None:
    if pid:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)  # Or a cell's `os.wait()` would get it.


def _offer_to_oom_killer(score: int) -> None:
    """When the machine runs out of memory, the kernel should pick the worker and spare its standby."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"%d" % score)
