"""A turn that this process runs, as its readers follow it."""

import asyncio
from collections.abc import Sequence

from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.server.storage.store import PAGE_EVENTS


class LiveTurn:
    """The events that may be sent so far. Readers keep only their place in it."""

    def __init__(self, session_id: str, turn_id: str) -> None:
        self.session_id, self.id = session_id, turn_id
        self._events: list[StreamEvent] = []
        self._changed = asyncio.Condition()

    @property
    def has_ended(self) -> bool:
        """Whether its last event has been published."""
        return bool(self._events) and self._events[-1].is_terminal

    async def publish(self, events: Sequence[StreamEvent]) -> None:
        """Let the readers have these."""
        async with self._changed:
            self._events += events
            self._changed.notify_all()

    async def events_after(self, after: int) -> list[StreamEvent] | None:
        """Wait for the next page. `None` if the turn has ended, and has no more."""
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._events) > after or self.has_ended)
        return self._events[after : after + PAGE_EVENTS] or None
