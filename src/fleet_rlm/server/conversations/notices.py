"""Telling a user's open pages that one of their conversations has changed."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from fleet_rlm.server.auth import Identity


class Watcher:
    """The conversations that one reader has yet to hear of. Each waits once, however often it changes."""

    def __init__(self) -> None:
        self._waiting: set[str] = set()
        self._queue = asyncio.Queue[str]()

    def add(self, session_id: str) -> None:
        """It never waits for the reader."""
        if session_id not in self._waiting:
            self._waiting.add(session_id)
            self._queue.put_nowait(session_id)

    async def next(self) -> str:
        """Wait for the id of a conversation that has changed."""
        session_id = await self._queue.get()
        self._waiting.remove(session_id)
        return session_id


class Notices:
    """The watchers in this process. Use it from the event loop."""

    def __init__(self) -> None:
        self._watchers: dict[Watcher, Identity] = {}

    def send(self, user: Identity, session_id: str) -> None:
        """Call it once the change can be read."""
        for watcher, owner in self._watchers.items():
            if owner == user:
                watcher.add(session_id)

    @contextmanager
    def watch(self, user: Identity) -> Iterator[Watcher]:
        """It hears of this user's conversations until the block ends."""
        self._watchers[watcher := Watcher()] = user
        try:
            yield watcher
        finally:
            del self._watchers[watcher]
