"""A run as its caller sees it: work on a thread of its own, whose events can be followed."""

import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import CancelledError, wait
from datetime import UTC, datetime
from typing import Any, Generic, Protocol, TypeVar

import dspy
from dspy import AdapterParseError, CodeInterpreterError

from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import explain
from fleet_rlm.runs.run import Run
from fleet_rlm.threads import Cancelled, Closing, current_scope, spawn

logger = logging.getLogger(__name__)


class Outcome(Protocol):
    """What a run's work returns."""

    @property
    def text(self) -> str:
        """The text of the `final` event."""

    def to_dict(self) -> dict[str, Any]:
        """Its payload."""


T = TypeVar("T", bound=Outcome)
F = TypeVar("F", bound=Callable[..., Any])


class Running(Closing, Generic[T]):
    """The work never waits for a reader. As a context manager, it is cancelled if the block ends before it does."""

    def __init__(self, run: Run, work: Callable[[], T], *, command: str, request: str) -> None:
        self.id = run.id
        self._run = run
        started = datetime.now(UTC).isoformat()
        run.record(name="run", id=run.id, command=command, request=request, model=run.planner.model, timestamp=started)
        self._done = spawn(lambda: self._finish(work))

    def events(self, after: int = 0) -> Iterator[StreamEvent]:
        """Each event after the one of this number, as it comes, to the end of the run."""
        return self._run.events.follow(after)

    def aevents(self, after: int = 0) -> AsyncIterator[StreamEvent]:
        """As `events`, for `async for`."""
        return self._run.events.afollow(after)

    def resolve(self, request_id: str, approved: bool, answer: str = "") -> bool:
        """Answer the `hitl_request` event with this id. False if it is not waiting."""
        return self._run.resolve(request_id, approved, answer)

    def cancel(self) -> None:
        """Stop the run, from any thread. `close` also waits for its end."""
        self._run.cancel()

    __iter__ = events
    __aiter__ = aevents

    def result(self, on_event: Callable[[StreamEvent], object] | None = None) -> T:
        """Wait for the end, with `on_event` called on this thread. A cancelled run raises `CancelledError`."""
        with self:
            for event in self:
                try:
                    if on_event:
                        on_event(event)
                except Exception:
                    logger.warning("on_event failed", exc_info=True)
        if error := self._done.exception():
            for each in filter(None, (error, error.__cause__)) if self._run.files.paths else ():
                each.add_note(f"The files that the run made are in {self._run.files.folder}")
            current_scope().check()  # If the caller was cancelled, that is what it must hear.
        return self._done.result()

    def close(self) -> None:
        """Cancel it if it still runs, and wait until it has cleaned up."""
        self.cancel()
        wait([self._done])

    _on_exit = close

    def _finish(self, work: Callable[[], T]) -> T:
        run = self._run
        try:
            with run.current(), dspy.context(lm=run.planner, send_stream=None):
                try:
                    outcome = work()
                finally:
                    run.files.collect_rest()
            run.events.add("final", outcome.text, outcome.to_dict() | self._totals(), None)
        except Cancelled:
            run.events.add("cancelled", "Cancelled.", self._totals(), None)
            raise CancelledError from None
        except (dspy.LMError, AdapterParseError) as cause:
            error = explain(cause)
            run.events.add("error", str(error), {"code": "ModelError"} | self._totals(), None)
            raise error from cause
        except BaseException as error:
            expected = isinstance(error, CodeInterpreterError | OSError)
            message = str(error) if expected else f"{type(error).__name__}: {error}"
            run.events.add("error", message, {"code": type(error).__name__} | self._totals(), None)
            raise
        return outcome

    def _totals(self) -> dict[str, Any]:
        meter = self._run.meter
        return {"usage": meter.usage.to_dict(), "seconds": round(meter.seconds, 3), "fallbacks": meter.fallbacks}


def with_keywords_of(start: Callable[..., Any]) -> Callable[[F], F]:
    """Have `help` and `inspect` show the keywords that a function passes on to `start` in its `**options`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        passed = [
            each for name, each in inspect.signature(start).parameters.items() if name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=[*own, *passed])  # type: ignore[attr-defined]
        return function

    return decorate
