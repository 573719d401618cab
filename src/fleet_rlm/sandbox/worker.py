"""The host's handle on one namespace in a sandbox."""

import json
import os
from collections.abc import Mapping
from time import monotonic
from typing import Any

from fleet_rlm.driver.mailbox import MOVING_SECONDS
from fleet_rlm.driver.values import TransferError
from fleet_rlm.errors import SandboxError, SandboxLost
from fleet_rlm.sandbox.cell import Cell
from fleet_rlm.sandbox.connection import Connection
from fleet_rlm.sandbox.results import CellResult
from fleet_rlm.sandbox.tools import ToolServer
from fleet_rlm.sandbox.transfer import Input, Transfer
from fleet_rlm.threads import cancellable

_STOPPING_SECONDS = 2


class Worker:
    """Runs one cell at a time. The process behind it may be replaced by its standby; the name stays."""

    def __init__(self, connection: Connection, transfer: Transfer, name: str | None = None) -> None:
        self.name = name or os.urandom(4).hex()
        self._connection = connection
        self._transfer = transfer
        self._tools = ToolServer(transfer, self._reply, connection.limits.tool_calls)
        self._cell: Cell | None = None
        self._error: SandboxError | None = None
        self._inputs: dict[str, Input] = {}
        # What the process is sure to have, and so is not sent again.
        self._has_inputs: dict[str, Input] = {}
        self._has_settings: dict[str, Any] = {}
        connection.listen(self.name, self)

    def opening(self, *, checkpoints: bool, forked: bool = False) -> str:
        """The message that makes the process. It travels with the first one that needs it."""
        return f"open {self.name} - {json.dumps({'checkpoints': checkpoints, 'forked': forked})}"

    def run(
        self,
        cell: Cell,
        request: dict[str, Any],
        variables: Mapping[str, object] | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        before: tuple[str, ...] = (),
        exact_value: bool = False,
    ) -> CellResult:
        """Run a cell to its end. `before` are messages that travel with it."""
        if self._cell and not self._cell.ending:
            self._follow(self._cell)  # Only a second Ctrl-C leaves one unfinished.
        self._check()
        try:
            self._add_variables(request, variables or {})
        except TransferError as error:
            return CellResult(error=f"TransferError: {error}", error_kind="exception")
        request.update({key: value for key, value in (settings or {}).items() if self._has_settings.get(key) != value})
        cell.id = os.urandom(4).hex()
        message = f"run {self.name} {cell.id} {cell.timeout} {self._transfer.write(request, trusted=True)}"
        has_inputs = self._inputs if variables else self._has_inputs
        self._has_inputs, self._has_settings = {}, {}
        if not self._exchange(cell, *before, message):
            return CellResult(error="The cell was interrupted before it started.", error_kind="interrupt")
        try:
            result = cell.result(self._transfer, exact_value=exact_value)
        except SandboxLost as error:
            self._error = error
            raise
        if cell.unbound:
            self._inputs = {}  # A cell may have removed their files.
        elif cell.ending == "done":
            self._has_inputs, self._has_settings = has_inputs, dict(settings or {})
        return result

    def fork(self, cell: Cell) -> "Worker":
        """A new worker with a copy of this one's variables."""
        copy = Worker(self._connection, self._transfer)
        try:
            opening = copy.opening(checkpoints=False, forked=True)
            if error := self.run(cell, {"fork": copy.name}, before=(opening,)).error:
                raise SandboxError(error)
        except BaseException:
            copy.close()
            raise
        copy._inputs, copy._has_inputs = self._inputs, self._has_inputs
        return copy

    def close(self, *, end_process: bool = True) -> None:
        """End its cell and tool calls. `end_process` is not needed if the whole sandbox is about to go."""
        self.on_end(SandboxLost("The interpreter was shut down."))
        self._connection.forget(self.name)
        self._inputs = self._has_inputs = {}
        if end_process:
            self._connection.send(f"close {self.name} - ", *self._transfer.removals())

    def on_message(self, kind: str, id: str, body: str) -> None:
        """Hand a message to the cell, or a tool call to a thread."""
        cell = self._cell
        if kind != "call":
            if cell and id == cell.id:
                if kind in ("crashed", "lost") or (kind == "done" and not body.startswith("- ")):
                    self._tools.abandon()
                cell.on_message(kind, body)
        elif len(id) > 64:
            raise ValueError("a tool call's id is too long")
        elif cell and cell.tools and (cell.ending or not cell.stopped):
            # A thread that outlives its cell goes on using the latest cell's tools.
            self._tools.submit(cell.tools, id, body)
        else:
            self._tools.refuse(id, "Host tools are not available now.")

    def on_end(self, error: SandboxError) -> None:
        """End the cell and its tool calls. Later cells raise this error."""
        self._error = self._error or error
        self._tools.close()
        if self._cell:
            self._cell.end("gone")

    def _check(self) -> None:
        if error := self._error or self._connection.error:
            raise type(error)(str(error)) from error.__cause__

    def _add_variables(self, request: dict[str, Any], variables: Mapping[str, object]) -> None:
        if variables:
            self._inputs = self._transfer.inputs(variables, self._inputs)
            request["variables"] = {
                name: None if self._has_inputs.get(name) is item else item.wire for name, item in self._inputs.items()
            }

    def _exchange(self, cell: Cell, *messages: str) -> bool:
        """Send the cell and wait for its end. Whatever interrupts the wait stops the cell before it is raised."""

        def send() -> None:
            self._cell = cell
            self._connection.send(*messages, *self._transfer.removals())

        try:
            with cancellable(cell.stop):
                if not cell.launch(send, lambda: self._connection.send(f"stop {self.name} {cell.id} ")):
                    return False
                self._follow(cell)
        except BaseException:
            if self._cell is cell and not cell.ending:
                cell.stop()
                cell.on_output = None
                self._connection.resync()  # The interrupt may have torn a write.
                self._follow(cell)
            raise
        if cell.raised:
            raise cell.raised
        if cell.ending == "gone":
            self._check()
        return True

    def _follow(self, cell: Cell) -> None:
        # The supervisor keeps the time. This deadline is for one that fails to.
        deadline = monotonic() + cell.timeout + _STOPPING_SECONDS + self._connection.limits.outage_seconds
        if self._error:
            cell.end("gone")
        cell.follow(lambda: self._connection.wait(cell.events, deadline + cell.waits_for_move * MOVING_SECONDS))

    def _reply(self, id: str, wire: str) -> None:
        self._connection.send(f"reply {self.name} {id} {wire}", *self._transfer.removals())
