"""Running a cell: binding its variables and tools, executing it, and describing how it ended."""

from __future__ import annotations

import builtins
import functools
import os
import sys
import threading
from contextlib import suppress

from .cells import FUTURE_ANNOTATIONS, clip, compile_cell, describe_error, exit_with, new_namespace
from .folders import folder
from .helpers import HELPERS
from .host import Host, Submitted
from .imports import prefer_workspace
from .interrupts import Interrupts
from .mailbox import Mailbox
from .notebook import Notebook, advice_for
from .plain_tier import with_hints
from .transfer import Transfer
from .values import Packed, TransferError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OUT_OF_MEMORY = 212
_HEADROOM_BYTES = 16 * 2**20
_REHEARSAL = {"code": "x = [n for n in range(2)]\nx += f'{x}'.split()\nlen(x)"}
_HOSTS_OWN = {"__import__", *(name for name in HELPERS if name.startswith("_"))}


class Runner:
    def __init__(self, mailbox: Mailbox, transfer: Transfer, interrupts: Interrupts, limits: dict[str, int]) -> None:
        self._mailbox = mailbox
        self._transfer = transfer
        self._interrupts = interrupts
        self._limits = limits
        self._host = Host(mailbox, transfer, interrupts)
        self._namespace = new_namespace()
        self._inputs: dict[str, Packed] = {}
        self._stubs: dict[str, Callable[..., Any]] = {}
        self._cell_count = 0
        self._value: object = None
        self._futures = 0
        self._notebook = Notebook()
        self._workspace = os.path.realpath(folder("workspace"))
        prefer_workspace(self._workspace)
        vars(builtins).update(HELPERS)

    def run(self, request: dict[str, Any], *, has_standby: bool) -> dict[str, Any]:
        """Run a cell, and return its outcome."""
        try:
            wants_media = request.get("want_media") or request.get("for_run")
            return (self._run_with_media if wants_media else self._run)(request, has_standby)
        finally:
            self._value = None

    def rehearse(self) -> None:
        """Go through the motions of a cell, in a namespace of its own."""
        request = self._transfer.read(self._transfer.write(_REHEARSAL))
        statements, last = compile_cell(request["code"], "<rehearsal>")
        self._present(self._notebook.evaluate(statements, last, {}), request)

    def _run_with_media(self, request: dict[str, Any], has_standby: bool) -> dict[str, Any]:
        from . import media

        before = media.survey_artifacts() if request.get("want_media") else None
        outcome = self._run(request, has_standby)
        figures = media.take_figures(self._value, as_files="for_run" in request)
        if "for_run" in request:
            outcome["artifacts"] = media.stamp(media.survey_artifacts())
        if before is None:
            return outcome
        made = [figures, media.new_artifacts(before, self._limits["artifact_bytes"])]
        return outcome | {"media": self._transfer.write(made, trusted=True)} if any(made) else outcome

    def _run(self, request: dict[str, Any], has_standby: bool) -> dict[str, Any]:
        try:
            self._bind(request)
        except (OSError, ValueError, MemoryError, ImportError) as error:
            return {"error": f"The cell's variables could not be loaded: {error!r}", "unbound": ""}
        self._cell_count += 1
        try:
            statements, last = compile_cell(request["code"], f"<cell {self._cell_count}>", self._futures)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            return {"error": describe_error(error) + advice_for(getattr(error, "text", None) or ""), "syntax": ""}
        self._futures = statements.co_flags & FUTURE_ANNOTATIONS
        self._host.begin_cell()
        try:
            try:
                self._interrupts.allow()
                if "prelude" in request:
                    exec(_compile_prelude(request["prelude"]), self._namespace)
                value = self._notebook.evaluate(statements, last, self._namespace)
                if last and _HOSTS_OWN.isdisjoint(last.co_names[:1]):
                    self._notebook.remember(value)
                return self._present(value, request)
            finally:
                self._interrupts.allowed = False
                if os.getpid() != self._mailbox.pid:  # The cell forked, and this is its child.
                    exit_with(sys.exc_info()[1])
                if reloading := sys.modules.get(f"{__package__}.reloading"):
                    reloading.report(self._workspace)
        except Submitted:
            return {"text": ""}
        except BaseException as error:
            if isinstance(error, SystemExit) and isinstance(error.code, int | None) and not error.code:
                return {"text": ""}  # as after a passing `unittest.main()`
            if has_standby:
                self._prefer_standby(error)
            if isinstance(error, KeyboardInterrupt) and (names := [t.name for t in threading.enumerate()[1:21]]):
                self._mailbox.notify(f"Threads that are still running: {', '.join(names)}")
            return {"error": with_hints(describe_error(error))}

    def _prefer_standby(self, error: BaseException) -> None:
        """Do not carry on from a state in which the next cell could not work."""
        if isinstance(error, MemoryError):
            try:
                bytes(_HEADROOM_BYTES)
            except MemoryError:
                os._exit(OUT_OF_MEMORY)
        if isinstance(error, KeyboardInterrupt):
            self._mailbox.catch_up()
            if self._mailbox.stopped_cell == self._mailbox.cell:
                # A stopped cell's threads must stop too. If they do not, the supervisor kills this process.
                for thread in set(threading.enumerate()).difference(self._host.earlier_threads):
                    with suppress(RuntimeError, AssertionError):
                        thread.join()

    def _present(self, value: object, request: dict[str, Any]) -> dict[str, Any]:
        self._value = value
        text = ""
        if value is not None and request.get("want_text", True):
            text = value if isinstance(value, str) else repr(value)
        outcome: dict[str, Any] = {"text": clip(text, self._limits["output_bytes"])}
        if request.get("want_value"):
            try:
                outcome["value"] = self._transfer.write(value)
            except TransferError as error:
                outcome["no_value"] = str(error)
        return outcome

    def _bind(self, request: dict[str, Any]) -> None:
        if setup := request.get("setup"):
            for name in self._stubs.keys() - setup["tools"]:
                self._namespace.pop(name, None)
            self._stubs = {name: self._host.stub(name) for name in setup["tools"]}
            self._host.fields = setup["fields"]
            vars(builtins).update({name: self._host.stub(name) for name in setup["helpers"]})
        vars(builtins).update(request.get("constants", ()))
        self._namespace.update(self._stubs, SUBMIT=self._host.SUBMIT)
        if variables := request.get("variables"):
            # None stands for "the same as last time". What has changed is let go of before its successor is loaded.
            self._inputs = {name: self._inputs[name] for name, wire in variables.items() if wire is None}
            for name, wire in variables.items():
                self._namespace.pop(name, None)
                if wire is not None:
                    self._inputs[name] = self._transfer.load(wire)
                self._namespace[name] = self._inputs[name].unpack(self._transfer.max_depth)


@functools.cache
def _compile_prelude(source: str) -> Any:
    return compile(source, "<prelude>", "exec")
