"""Work outside conversations that costs a sandbox or a model call: bounded, and cleaned up after a cancel."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import dspy

from fleet_rlm.server.auth import Identity
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.errors import ApiError

T = TypeVar("T")


class Work:
    """The calls that are running, and whose they are."""

    def __init__(self, config: MCPRuntimeConfig) -> None:
        self._config = config
        self._tasks: dict[asyncio.Task[Any], Identity] = {}
        self._queues = WeakValueDictionary[Identity, asyncio.Lock]()

    def one_at_a_time(self, user: Identity) -> asyncio.Lock:
        """For reading that takes a thread and much memory, and that a page asks for too often to be refused."""
        return self._queues.setdefault(user, asyncio.Lock())

    async def run(self, user: Identity, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """On a task of its own, which is cancelled once. anyio would cancel each wait of its clean-up too."""
        users = list(self._tasks.values())
        if users.count(user) >= self._config.max_turns_per_user or len(users) >= self._config.max_turns:
            raise ApiError(429, "too_many_calls", "Too many calls are running. Wait for one to end.")
        # DSPy would keep every user's prompts in two lists of the process.
        with dspy.context(disable_history=True, trace=None):
            task = asyncio.create_task(work())
        self._tasks[task] = user
        task.add_done_callback(self._tasks.pop)
        try:
            return await asyncio.shield(task)
        finally:
            _cancel(task)

    async def aclose(self) -> None:
        """Cancel them all, and wait until they have cleaned up."""
        await asyncio.gather(*map(_cancel, self._tasks), return_exceptions=True)


def _cancel(task: asyncio.Task[T]) -> asyncio.Task[T]:
    if not task.cancelling():
        task.cancel()
    return task
