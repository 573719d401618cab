"""One cell on its way through the sandbox, and what the driver's messages about it mean."""

import contextvars
import io
import json
import re
import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import monotonic
from typing import Any

from fleet_rlm.driver.values import TransferError
from fleet_rlm.errors import SandboxLost
from fleet_rlm.sandbox.results import CellResult, ErrorKind
from fleet_rlm.sandbox.spec import Limits
from fleet_rlm.sandbox.tools import Caller, Invoke
from fleet_rlm.sandbox.transfer import Transfer
from fleet_rlm.threads import awaiting_loop, current_scope

_ENDINGS = ("done", "crashed", "lost")
_FIGURE_BYTES = 256 * 2**20


class Cell:
    """Collects what the driver says of one cell. With `invoke`, the cell may call host tools."""

    def __init__(
        self,
        timeout: float,
        limits: Limits,
        invoke: Invoke | None = None,
        on_output: Callable[[str, str], None] | None = None,
    ) -> None:
        self.timeout = timeout
        self.id = ""
        self.ending = ""
        self.stopped = False
        self.unbound = False
        self.artifacts_stamp: str | None = None
        self.waits_for_move = False
        self.raised: BaseException | None = None
        self.events: SimpleQueue[tuple[str, str]] = SimpleQueue()
        self.tools = invoke and Caller(invoke, contextvars.copy_context(), current_scope(), awaiting_loop(), self.abort)
        self.on_output = on_output
        self._limits = limits
        self._started = monotonic()
        self._lock = threading.RLock()  # A send that ends the connection may cancel this very cell.
        self._send_stop: Callable[[], None] | None = None
        self._streams = {"stdout": io.StringIO(newline=""), "stderr": io.StringIO(newline="")}
        self._room = 2 * limits.output_bytes + 1000
        self._submitted: str | None = None
        self._last_words = ""

    def launch(self, send: Callable[[], None], send_stop: Callable[[], None]) -> bool:
        """Send the cell, unless it has been stopped already."""
        with self._lock:
            if self.stopped:
                return False
            self._send_stop = send_stop
            self._started = monotonic()
            send()
            return True

    def stop(self) -> None:
        """Interrupt it, or keep it from being sent. Any thread may call this, more than once."""
        with self._lock:
            if self._send_stop and not self.stopped and not self.ending:
                self._send_stop()
            self.stopped = True

    def abort(self, error: BaseException) -> None:
        """Stop the cell, and raise this to its caller."""
        self.raised = self.raised or error
        self.stop()

    def on_message(self, kind: str, body: str) -> None:
        """Take one of the driver's messages. A ValueError means that it broke the rules."""
        if self.ending:
            return
        if kind == "out":
            stream, _, quoted = body.partition(" ")
            text = _read_text(quoted)
            self._room -= len(text)
            if stream not in self._streams or not text or self._room < 0:
                raise ValueError("it sent more output than Limits.output_bytes allows")
            self._streams[stream].write(text)
            if self.on_output:
                self.events.put((stream, text))
        elif kind == "submit":
            self._submitted = self._submitted or body
        elif kind == "moving":
            if not self.waits_for_move:
                self.waits_for_move = True
                self.events.put(("", ""))  # The caller has a later deadline now.
        elif kind in _ENDINGS:
            self.end(kind, body)
        else:
            raise ValueError(f"it sent a message of the unknown kind {kind!r}")

    def end(self, ending: str, last_words: str = "") -> None:
        """Wake the caller. Only the first ending counts."""
        if not self.ending:
            self._last_words, self.ending = last_words, ending
            self.events.put(("", ""))

    def follow(self, next_event: Callable[[], tuple[str, str]]) -> None:
        """Hand output to the observer, on the caller's thread, until the cell ends."""
        while not self.ending or not self.events.empty():
            stream, text = next_event()
            if stream and self.on_output:
                self.on_output(stream, text)

    def result(self, transfer: Transfer, *, exact_value: bool) -> CellResult:
        """`exact_value` makes it an error for the value not to arrive, where its text would otherwise stand in."""
        reason, _, body = self._last_words.partition(" ")
        try:
            outcome = self._read_outcome(transfer, body)
        except ValueError as error:
            raise SandboxLost(f"The sandbox broke the protocol: {error}") from error
        self.unbound, self.artifacts_stamp = "unbound" in outcome, outcome.get("artifacts")
        error_text, kind = self._describe_error(reason, outcome)
        value = submitted = None
        figures: list[bytes] = []
        artifacts: dict[str, bytes] = {}
        try:
            if "media" in outcome:
                room = self._limits.artifact_bytes + _FIGURE_BYTES
                figures, artifacts = _checked_media(transfer.read(outcome["media"], max_bytes=room))
            if self._submitted:
                submitted = _checked_fields(transfer.read(self._submitted))
            if "no_value" in outcome and exact_value:
                raise TransferError(outcome["no_value"])
            value = transfer.read(outcome["value"]) if "value" in outcome else outcome.get("text") or None
        except TransferError as error:
            error_text, kind = f"TransferError: {error}", "exception"
        return CellResult(
            stdout=self._streams["stdout"].getvalue(),
            stderr=self._streams["stderr"].getvalue(),
            value=value,
            value_text=outcome.get("text", ""),
            error=error_text,
            error_kind=kind,
            submitted=submitted,
            figures=figures,
            artifacts=artifacts,
            seconds=monotonic() - self._started,
        )

    def _read_outcome(self, transfer: Transfer, body: str) -> dict[str, str]:
        if self.ending != "done":
            return {"error": _read_text(body)}
        outcome = transfer.read(body, max_bytes=4 * self._limits.output_bytes + 2**20)
        if type(outcome) is not dict or any(type(item) is not str for item in outcome.values()):
            raise ValueError("a cell's outcome is malformed.")
        return outcome

    def _describe_error(self, reason: str, outcome: dict[str, str]) -> tuple[str | None, ErrorKind | None]:
        error = outcome.get("error")
        if error is None and reason == "-":
            return None, None
        stops: dict[str, tuple[str, ErrorKind]] = {
            "timeout": (f"The cell timed out after {self.timeout:g} s.", "timeout"),
            "interrupt": ("The cell was interrupted.", "interrupt"),
        }
        if self.ending == "lost":
            printed = self._streams["stdout"].getvalue()[-2000:] + self._streams["stderr"].getvalue()[-2000:]
            cause = f"{stops[reason][0]} {error}" if reason in stops else error
            raise SandboxLost(
                f"{cause} No standby copy was left, so the variables are gone and this interpreter cannot go on."
                + (f" Its last output:\n{printed}" if printed else "")
            )
        if reason not in stops:
            kind: ErrorKind = "crash" if self.ending == "crashed" else "syntax" if "syntax" in outcome else "exception"
            return error, kind if error is not None else None
        what, kind = stops[reason]
        if self.ending == "crashed":
            return f"{what} {error}", kind
        where = (error or "").removesuffix("KeyboardInterrupt")
        kept = "Variables are kept, with whatever the cell had set so far. Any child processes were interrupted too."
        return f"{where.rstrip()}\n{what} {kept}".lstrip(), kind


def _read_text(quoted: str) -> str:
    if not quoted.startswith('"'):
        raise ValueError("it sent something else in place of text")
    text: str = json.loads(quoted)
    return text


def _checked_media(media: Any) -> tuple[list[bytes], dict[str, bytes]]:
    """Users will save artifacts under their names, so a name cannot lead out of a folder."""
    match media:
        case list(figures), dict(artifacts) if (
            all(type(content) is bytes for content in (*figures, *artifacts.values()))
            and all(figure.startswith(b"\x89PNG") for figure in figures)
            and all(type(name) is str and not {"", ".."} & set(re.split(r"[/\\]", name)) for name in artifacts)
        ):
            return figures, artifacts
    raise TransferError("The cell's figures or artifacts are malformed.")


def _checked_fields(fields: Any) -> dict[str, Any]:
    if type(fields) is not dict or any(type(name) is not str for name in fields):
        raise TransferError("The value is malformed.")
    return fields
