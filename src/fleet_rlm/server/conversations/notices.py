"""Telling a user's open pages that one of their conversations has changed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fleet_rlm.server.auth import Identity


class Watcher:
    """The conversations that one reader has yet to hear of. Each waits once, however often it changes."""

    def __init__(self) -> None:
        self._is_deleted: dict[str, bool] = {}
        self._queue = asyncio.Queue[str]()

    def add(self, session_id: str, deleted: bool) -> None:
        """It never waits for the reader."""
        if session_id not in self._is_deleted:
            self._queue.put_nowait(session_id)
        self._is_deleted[session_id] = deleted or self._is_deleted.get(session_id, False)

    async def next(self) -> tuple[str, bool]:
        """Wait for the id of a conversation that has changed, and whether it was deleted."""
        session_id = await self._queue.get()
        return session_id, self._is_deleted.pop(session_id)


class Notices:
    """The watchers in this process. Use it from the event loop."""

    def __init__(self) -> None:
        self._watchers: dict[Watcher, Identity] = {}

    def send(self, user: Identity, session_id: str, *, deleted: bool = False) -> None:
        """Call it once the change can be read."""
        for watcher, owner in self._watchers.items():
            if owner == user:
                watcher.add(session_id, deleted)

    @contextmanager
    def watch(self, user: Identity) -> Iterator[Watcher]:
        """It hears of this user's conversations until the block ends."""
        self._watchers[watcher := Watcher()] = user
        try:
            yield watcher
        finally:
            del self._watchers[watcher]
