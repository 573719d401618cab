"""When a stop's SIGINT may become a KeyboardInterrupt: only in the cell's own code, never in the driver's."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .mailbox import Mailbox


class Interrupts:
    def __init__(self, mailbox: Mailbox) -> None:
        self.allowed = False
        self._mailbox = mailbox
        self._signalled = False
        self._interrupted_cell = ""

    def listen(self) -> None:
        _signal.signal(_signal.SIGINT, self._on_signal)  # `signal` is ten times as slow, and each cell pays.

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
        self.allowed = False
        try:
            return exchange(*arguments)
        finally:
            self.allow()

    def _on_signal(self, *_: object) -> None:
        if not self.allowed:
            self._signalled = True
        elif self._interrupted_cell != self._mailbox.cell:
            raise KeyboardInterrupt
