"""One `ask` or one turn, as the code inside it sees it: models, budget, events, cancelling and approvals."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import dspy

from fleet_rlm.config.concern import known_secrets
from fleet_rlm.runs.budget import Meter, Role, Usage
from fleet_rlm.runs.events import EventKind
from fleet_rlm.runs.metered import MeteredLM
from fleet_rlm.runs.nodes import Node, NodeKind, current_node
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.runs.runlog import RunLog, new_run_id
from fleet_rlm.runs.stream import EVENT_CHARACTERS, WHOLE_CHARACTERS, EventStream
from fleet_rlm.sandbox.tools import Abandoned
from fleet_rlm.threads import Cancellation, Cancelled, spawn

T = TypeVar("T")

NOTICE_SECONDS = 20


@dataclass(frozen=True)
class Reply:
    """The user's answer to a `hitl_request`."""

    approved: bool
    answer: str = ""


class Run:
    def __init__(
        self, meter: Meter, planner: Any, delegate: Any, *, folder: Path | None = None, reply_seconds: float = 0
    ) -> None:
        """It is saved in `folder`, if one is given. With no `reply_seconds`, nobody is there to be asked."""
        self.id = new_run_id()
        self.meter = meter
        self.planner = MeteredLM(planner, self, "planner")
        self.delegate = MeteredLM(delegate, self, "delegate", fallback=planner)
        self.closer = MeteredLM(planner, self, "wrap_up")
        """The planner, for the last call, which may use what the budget has held back."""
        self.log = RunLog(folder, self.id) if folder else None
        self.artifacts: list[str] = []
        self.replayed_skills: list[str] = []
        keys = [*known_secrets(), *(lm.kwargs.get("api_key") for lm in (self.planner, self.delegate))]
        self.events = EventStream(self.id, Redactor(keys), self.log)
        self._reply_seconds = reply_seconds
        self._cancelled: Future[None] = Future()
        self._questions: dict[str | None, Future[Reply]] = {}
        self._lock = threading.Lock()
        self.tree_lock = threading.RLock()

    def emit(self, kind: EventKind, text: str = "", /, **payload: Any) -> str | None:
        node = current_node.get()
        return self.events.add(kind, text, payload, node.id if node and node.run is self else None)

    def record(self, **row: Any) -> None:
        """Add a line that is no event to the run's log."""
        if self.log:
            self.log.write(self.events.redactor.data(row, EVENT_CHARACTERS))

    def keep(self, name: str, content: bytes) -> None:
        """Save a file that the run made. `name` is relative, and has no `..`."""
        if self.log:
            try:
                self.log.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                (path := self.log.artifacts / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error  # Without the host's path.
                self.emit("warning", f"{name} could not be saved: {cause}", code="artifact_lost", name=name)
                return
            self.artifacts += [name] * (name not in self.artifacts)
            self.emit("status", f"Saved {name}", code="artifact", name=name, size_bytes=len(content))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the run of the code in the block, and of the threads and tool calls that it starts."""
        with Node(self, None):
            yield

    def node(self, kind: NodeKind, *, depth: int | None = None) -> Node:
        return Node(self, kind, depth=depth)

    def charge(self, used: Usage) -> None:
        with self.tree_lock:
            node = current_node.get()
            while node:
                node.usage += used
                node = node.parent

    @property
    def cancelled(self) -> bool:
        return self._cancelled.done()

    def cancel(self) -> None:
        with self._lock:
            if not self.cancelled:
                self._cancelled.set_result(None)

    def check(self, role: Role = "planner") -> None:
        if self.cancelled:
            raise Cancelled
        if any(call.done() for call in _abandonments()):
            raise Abandoned
        if self.meter.seconds_left(role) == 0:
            raise self.meter.out_of_time()

    def call(
        self,
        function: Callable[[], T],
        *,
        role: Role = "planner",
        grace: float | None = 0.8,
        meanwhile: Callable[[float], None] | None = None,
    ) -> T:
        """Call something that blocks. As soon as `check` would raise, it is stopped, with `grace` seconds to end.

        While it lasts, `meanwhile` is called now and then with the seconds so far.
        """
        self.check(role)
        running, started = spawn(function, stop := Cancellation()), monotonic()
        try:
            while not running.done():
                self._wait(running, NOTICE_SECONDS if meanwhile else None, role)
                if meanwhile and not running.done():
                    meanwhile(monotonic() - started)
        except BaseException:
            stop.cancel()
            if not wait([running], grace).done or running.exception():
                raise
        return running.result()

    def sleep(self, seconds: float, role: Role = "planner") -> None:
        self._wait(Future(), seconds, role)

    def ask_user(self, question: str, /, **details: Any) -> Reply:
        """Raise a `hitl_request`, and wait. No reply in time is a no."""
        if len(question) + len(str(details)) > WHOLE_CHARACTERS:
            return Reply(False, "It is too long to be shown to the user for approval.")
        waiting: Future[Reply] = Future()
        with self._lock:  # The reply may come as soon as the event is out.
            request_id = self.emit("hitl_request", question, **details, timeout_seconds=self._reply_seconds)
            self._questions[request_id] = waiting
        try:
            self._wait(waiting, self._reply_seconds, "planner")
        finally:
            timed_out = self.resolve(request_id, False, "The user did not reply.") and not self.cancelled
            reply = waiting.result()
            self.emit(
                "hitl_resolved", reply.answer, request_id=request_id, approved=reply.approved, timed_out=timed_out
            )
        return reply

    def resolve(self, request_id: str | None, approved: bool, answer: str = "") -> bool:
        """Answer a `hitl_request`. False if no request with this id is waiting."""
        with self._lock, suppress(KeyError):
            self._questions.pop(request_id).set_result(Reply(approved is True, answer))
            return True
        return False

    def _wait(self, future: Future[Any], seconds: float | None, role: Role) -> None:
        limits = [limit for limit in (seconds, self.meter.seconds_left(role)) if limit is not None]
        wait([future, self._cancelled, *_abandonments()], min(limits, default=None), FIRST_COMPLETED)
        if not future.done():
            self.check(role)


def _abandonments() -> list[Future[None]]:
    """One for each tool call that this code runs in. It is done when the cell that waits for the call is stopped."""
    futures = (getattr(callback, "abandoned", None) for callback in dspy.settings.callbacks)
    return [future for future in futures if isinstance(future, Future)]


def current_run() -> Run | None:
    node = current_node.get()
    return node.run if node else None
