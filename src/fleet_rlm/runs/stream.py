"""A run's events: numbered, made safe, saved, and kept for any number of readers, each at its own pace."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from fleet_rlm.runs.events import EventKind, StreamEvent
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.runs.runlog import RunLog
from fleet_rlm.threads import wait_on

EVENT_CHARACTERS = 20_000
WHOLE_CHARACTERS = 1_000_000
"""For what must be seen whole: an answer, or an action that is to be approved."""
RUN_CHARACTERS = 16_000_000
_ESSENTIAL = ("hitl_request", "hitl_resolved", "final", "error", "cancelled")


class EventStream:
    """All the events of one run. None is added after a terminal one."""

    def __init__(self, run_id: str, redactor: Redactor, log: RunLog | None) -> None:
        self.redactor = redactor
        self.run_id = run_id
        self._log = log
        self._events: list[StreamEvent] = []
        self._room = RUN_CHARACTERS
        self._dropping = False
        self._changed = threading.Condition()
        self._wakes: list[Callable[[], object]] = []

    def add(self, kind: EventKind, text: str, payload: Mapping[str, Any], parent_id: str | None) -> str | None:
        """The event's id; `None` if it was dropped, as the run has ended or has shown too much."""
        limit = WHOLE_CHARACTERS if kind in _ESSENTIAL else EVENT_CHARACTERS
        approval = kind == "hitl_request"
        text = self.redactor.text(text, limit, for_approval=approval)
        payload = self.redactor.data(payload, limit, for_approval=approval)
        closes = kind == "tool_result" or payload.get("code") in ("ended", "stopped")
        with self._changed:
            if self._has_ended():
                return None
            if self._room < 0 and not (kind in _ESSENTIAL or closes):
                if not self._dropping:
                    notice = "The run goes on, but has made too many events for more to be shown."
                    self._append(kind="warning", text=notice, payload={"code": "events_dropped"})
                self._dropping = True
                return None
            event = self._append(kind=kind, text=text, payload=payload, parent_id=parent_id)
            self._room -= len(event.model_dump_json())
            return event.id

    def follow(self, after: int = 0) -> Iterator[StreamEvent]:
        """Each event after the one of this number, as it comes, to the end of the run."""
        while events := self._wait(after):
            yield from events
            after += len(events)

    async def afollow(self, after: int = 0) -> AsyncIterator[StreamEvent]:
        """As `follow`, for `async for`."""
        while events := await self._await(after):
            for event in events:
                yield event
            after += len(events)

    def _append(self, **fields: Any) -> StreamEvent:
        event = StreamEvent(id=f"{self.run_id}.{len(self._events) + 1}", **fields)
        if self._log and event.kind != "assistant_token":  # The final event has the whole reply.
            self._log.write(event.model_dump(mode="json"))
        self._events.append(event)
        self._changed.notify_all()
        while self._wakes:
            with suppress(RuntimeError):  # The reader's loop is closed.
                self._wakes.pop()()
        return event

    def _wait(self, after: int) -> list[StreamEvent]:
        with self._changed:
            while len(self._events) <= after and not self._has_ended():
                wait_on(self._changed)
            return self._events[after:]

    async def _await(self, after: int) -> list[StreamEvent]:
        """Without the lock, which a writer holds while it writes to the disk."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        while len(self._events) <= after and not self._has_ended():
            changed.clear()
            self._wakes.append(lambda: loop.call_soon_threadsafe(changed.set))
            if len(self._events) <= after and not self._has_ended():  # Read again, now that no event can be missed.
                await changed.wait()
        return self._events[after:]

    def _has_ended(self) -> bool:
        return bool(self._events) and self._events[-1].is_terminal
