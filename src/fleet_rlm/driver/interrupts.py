"""When a signal, such as a stop's, may become an exception: only in the cell's own code, never in the driver's."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import functools
import os
import threading
from contextlib import suppress

from .cells import describe_error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .mailbox import Mailbox

_set_handler, _get_handler = _signal.signal, _signal.getsignal


class _Guarded(functools.partial):  # type: ignore[type-arg]
    """A cell's signal handler, as it is installed."""


class Interrupts:
    def __init__(self, mailbox: Mailbox) -> None:
        self.allowed = False
        self._mailbox = mailbox
        self._signalled = False
        self._shielding = self._reporting = False
        self._interrupted_cell = ""

    def listen(self) -> None:
        _set_handler(_signal.SIGINT, self._on_signal)  # `signal` is ten times as slow, and each cell pays.

    def guard_handlers(self) -> None:
        """Have `signal.signal` install a cell's handlers behind `_run_handler`, out of the cell's sight."""

        def unguarded(handler: Any) -> Any:
            return handler.args[0] if isinstance(handler, _Guarded) else handler

        def set_handler(number: int, handler: Any) -> Any:
            guarded = _Guarded(self._run_handler, handler) if callable(handler) else handler
            return unguarded(_set_handler(number, guarded))

        _signal.signal, _signal.getsignal = set_handler, lambda number: unguarded(_get_handler(number))

    def allow(self) -> None:
        """Act on a stop that came meanwhile. Its signal must not then interrupt the cell's clean-up as well."""
        if self._signalled:
            self._signalled = False
            self._mailbox.catch_up()
        stopped = self._mailbox.stopped_cell == self._mailbox.cell != self._interrupted_cell
        if stopped:
            self._interrupted_cell = self._mailbox.cell
        self.allowed = True
        if stopped:
            raise KeyboardInterrupt

    def shield(self, exchange: Callable[..., Any], *arguments: str) -> Any:
        """An interrupt must not tear a message. A stop ends the wait for a reply by itself."""
        if os.getpid() != self._mailbox.pid:
            raise RuntimeError("SUBMIT and host tools cannot be called from a child process. Use threads instead.")
        if threading.current_thread() is not threading.main_thread() or not self.allowed:
            return exchange(*arguments)
        try:
            self._shielding, self.allowed = True, False
            return exchange(*arguments)
        finally:
            self._shielding = False
            self.allow()

    def _run_handler(self, handler: Callable[..., Any], number: int, frame: object) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if self.allowed or self._shielding or os.getpid() != self._mailbox.pid:
                raise
            if not self._reporting:  # A fast timer fires again during the report.
                self._reporting = True
                with suppress(Exception):
                    traceback = describe_error(error)
                    self._mailbox.notify(f"A signal handler raised between cells, which stopped nothing:\n{traceback}")
                self._reporting = False

    def _on_signal(self, *_: object) -> None:
        if not self.allowed:
            self._signalled = True
        elif self._interrupted_cell != self._mailbox.cell:
            raise KeyboardInterrupt
