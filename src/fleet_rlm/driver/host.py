"""What a cell calls to reach the host: tools and `SUBMIT`."""

from __future__ import annotations

import builtins
import functools
import itertools
import os
import threading
from contextlib import suppress

from .folders import note_working_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from .interrupts import Interrupts
    from .mailbox import Mailbox
    from .transfer import Transfer


class Submitted(BaseException):
    """Ends a cell at `SUBMIT`."""


class Host:
    def __init__(self, mailbox: Mailbox, transfer: Transfer, interrupts: Interrupts) -> None:
        self.fields: list[str] = []
        self.earlier_threads: list[threading.Thread] = []
        self._mailbox = mailbox
        self._transfer = transfer
        self._interrupts = interrupts
        self._call_ids = itertools.count()
        self._noted = "", ""
        self._submitted = False

    def begin_cell(self) -> None:
        self.earlier_threads = threading.enumerate()
        self._noted = "", ""
        self._submitted = False

    def stub(self, name: str) -> Callable[..., Any]:
        def tool(*args: Any, **kwargs: Any) -> Any:
            # With the process in it, an id is never used again after a rollback.
            call_id = f"{self._mailbox.pid}.{next(self._call_ids)}"
            wire = self._transfer.write([name, list(args), kwargs])
            if not (reply := self._interrupts.shield(self._call, call_id, wire)):
                raise KeyboardInterrupt
            error_type, value = self._transfer.read(reply)
            if error_type:
                raise _tool_error(error_type)(value)
            return value

        tool.__name__ = tool.__qualname__ = name
        return tool

    def _call(self, id: str, wire: str) -> str:
        with suppress(OSError):  # Noting the folder anew for each call would add a fifth to its cost here.
            if (place := (self._mailbox.cell, os.getcwd())) != self._noted:
                note_working_folder(self._mailbox.worker)
                self._noted = place
        return self._mailbox.call(id, wire)

    def SUBMIT(self, /, *values: Any, **fields: Any) -> NoReturn:
        """Hand the final output to the host, and end the cell."""
        thread = threading.current_thread()
        if thread is not threading.main_thread() and (thread in self.earlier_threads or not self._mailbox.cell):
            raise RuntimeError("SUBMIT cannot be called from a thread that an earlier cell started.")
        if not self._submitted:
            names = self.fields or ["output"]
            usage = f"Use SUBMIT({', '.join(self.fields) or 'name=value, ...'})."
            if len(values) > len(names):
                raise TypeError(f"SUBMIT got {len(values)} positional values but takes {len(names)}. {usage}")
            if twice := fields.keys() & names[: len(values)]:
                raise TypeError(f"SUBMIT got two values for {', '.join(sorted(twice))}. {usage}")
            fields = dict(zip(names, values, strict=False)) | fields
            if missing := [name for name in self.fields if name not in fields]:
                raise TypeError(f"SUBMIT is missing {', '.join(missing)}. {usage}")
            # Sent at once, so that it stands whatever the cell does next.
            self._interrupts.shield(
                self._mailbox.send, "submit", self._mailbox.cell or "-", self._transfer.write(fields)
            )
            self._submitted = True
        raise Submitted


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
