"""One `ask` or one turn, as the code inside it sees it: models, budget, events, cancelling and approvals."""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleet_rlm.config.concern import known_secrets
from fleet_rlm.runs.base import BaseRun
from fleet_rlm.runs.budget import Meter
from fleet_rlm.runs.files import RunFiles
from fleet_rlm.runs.metered import MeteredLM
from fleet_rlm.runs.nodes import Node
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.runs.runlog import RunLog, default_folder, new_run_id
from fleet_rlm.runs.stream import EVENT_CHARACTERS, WHOLE_CHARACTERS, EventStream
from fleet_rlm.threads import assigned

logger = logging.getLogger(__name__)

_current_run: ContextVar["Run | None"] = ContextVar("current_run", default=None)


@dataclass(frozen=True)
class Reply:
    """The user's answer to a `hitl_request`."""

    approved: bool
    answer: str = ""


class Run(BaseRun):
    """A `BaseRun` with its models, its log and files, and its questions to the user."""

    def __init__(
        self, meter: Meter, planner: Any, delegate: Any, *, folder: Path | None = None, reply_seconds: float = 0
    ) -> None:
        """It is saved in `folder`, if one is given. With no `reply_seconds`, nobody is there to be asked."""
        self.id = new_run_id()
        self.planner = MeteredLM(planner, self, "planner")
        self.delegate = MeteredLM(delegate, self, "delegate", fallback=planner)
        self.closer = MeteredLM(planner, self, "wrap_up")
        """The planner, for the last call, which may use what the budget has held back."""
        self.log = RunLog(folder, self.id) if folder else None
        self.files = RunFiles(self.log.artifacts if self.log else default_folder() / self.id, self.emit)
        self.replayed_skills: list[str] = []
        keys = [*known_secrets(), *(lm.kwargs.get("api_key") for lm in (self.planner, self.delegate))]
        super().__init__(meter, EventStream(self.id, Redactor(keys), self.log))
        self._reply_seconds = reply_seconds
        self._questions: dict[str | None, Future[Reply]] = {}
        self._lock = threading.Lock()

    def record(self, **row: Any) -> None:
        """Add a line that is no event to the run's log."""
        if self.log:
            self.log.write(self.events.redactor.data(row, EVENT_CHARACTERS))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the run of the code in the block, and of the threads and tool calls that it starts."""
        with assigned(_current_run, self), self.scope.current(), Node(self.events, None):
            yield

    def ask_user(self, question: str, /, **details: Any) -> Reply:
        """Raise a `hitl_request`, and wait. No reply in time is a no."""
        if len(question) + len(str(details)) > WHOLE_CHARACTERS:
            return Reply(False, "It is too long to be shown to the user for approval.")
        waiting: Future[Reply] = Future()
        with self._lock:  # The reply may come as soon as the event is out.
            request_id = self.emit("hitl_request", question, **details, timeout_seconds=self._reply_seconds)
            self._questions[request_id] = waiting
        try:
            self.wait(waiting, self._reply_seconds)
        finally:
            is_stopped = self._scope_here().cancelled
            silence = "The turn was stopped first." if is_stopped else "The user did not reply."
            timed_out = self.resolve(request_id, False, silence) and not is_stopped
            reply = waiting.result()
            self.emit(
                "hitl_resolved", reply.answer, request_id=request_id, approved=reply.approved, timed_out=timed_out
            )
        return reply

    def resolve(self, request_id: str | None, approved: bool, answer: str = "") -> bool:
        """Answer a `hitl_request`. False if no request with this id is waiting."""
        with self._lock:
            waiting = self._questions.pop(request_id, None)
            if waiting:
                waiting.set_result(Reply(approved is True, answer))
            return waiting is not None


def current_run() -> Run | None:
    """The run that this code is a part of, if any."""
    return _current_run.get()


def warn_user(message: str, code: str) -> None:
    """As an event of the current run, or in the log if there is no run."""
    if run := current_run():
        run.emit("warning", message, code=code)
    else:
        logger.warning("%s", message)
