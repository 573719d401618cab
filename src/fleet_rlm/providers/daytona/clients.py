"""The SDK clients that the sandboxes of an account share."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Protocol, TypeVar

WARM_EVERY_SECONDS = 3.0
"""The SDK drops a connection that has been idle for 5 s, and most model calls take longer."""
WARM_FOR_SECONDS = 300.0
WARM_CONNECTIONS = 2
"""Replies to overlapping tool calls need the second, as does a new sandbox, whose stream keeps the first."""
LINGER_SECONDS = 5.0
"""How long an unused client stays open. After that its connections have expired anyway."""
USERS_PER_CLIENT = 16
"""At every request, the SDK's HTTP pool does work that grows with the square of its connections."""

T = TypeVar("T")


class Closable(Protocol):
    """The client of either API."""

    async def close(self) -> None: ...


Sdk = TypeVar("Sdk", bound=Closable)


class Account(Generic[Sdk]):
    """What a process shares among all its sandboxes on one Daytona account."""

    def __init__(self, build: Callable[[], Sdk]) -> None:
        self.has_default_snapshot: bool | None = None
        """None until a start has looked."""
        self.default_image_usable = True
        self._build = build
        self._clients: list[SharedClient[Sdk]] = []

    def join(self, user: object) -> "SharedClient[Sdk]":
        """The first client with room. The user must `leave` it."""
        client = next((client for client in self._clients if client.has_room), None)
        if client is None:
            self._clients.append(client := SharedClient(self._build))
        client.note_use(user)
        return client


class SharedClient(Generic[Sdk]):
    """Opens the SDK's client for its first user and closes it after the last. Use it on the shared loop only."""

    def __init__(self, build: Callable[[], Sdk]) -> None:
        self._build = build
        self._sdk: Sdk | None = None
        self._opening = asyncio.Lock()
        self._users: dict[object, Callable[[], Awaitable[object]] | None] = {}
        self._last_used = 0.0

    @property
    def has_room(self) -> bool:
        return len(self._users) < USERS_PER_CLIENT

    async def open(self) -> Sdk:
        """The client, which is built if nobody has it open."""
        async with self._opening:
            if self._sdk is None:
                _survive_exit(asyncio.get_running_loop())
                self._sdk = await asyncio.to_thread(self._build)  # loading certificates blocks
                self._tending = asyncio.create_task(self._tend(self._sdk))
            return self._sdk

    def note_use(self, user: object, cheap_request: Callable[[], Awaitable[object]] | None = None) -> None:
        """Record traffic, and a request with which to keep its connection warm."""
        self._users[user] = cheap_request
        self._last_used = time.monotonic()

    def leave(self, user: object) -> None:
        """The client closes a while after its last user has left."""
        self._users.pop(user, None)
        self._last_used = time.monotonic()

    async def _tend(self, sdk: Sdk) -> None:
        while True:
            idle = time.monotonic() - self._last_used
            if not self._users and idle >= LINGER_SECONDS:
                break
            if WARM_EVERY_SECONDS <= idle < WARM_FOR_SECONDS:
                await self._warm()
            await asyncio.sleep(WARM_EVERY_SECONDS - (idle if idle < WARM_EVERY_SECONDS else 0))
        self._sdk = None
        await sdk.close()

    async def _warm(self) -> None:
        if request := next(filter(None, reversed(self._users.values())), None):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(WARM_EVERY_SECONDS):
                    await asyncio.gather(*(request() for _ in range(WARM_CONNECTIONS)), return_exceptions=True)


class _ExitProofExecutor(ThreadPoolExecutor):
    """Python stops its thread pools before `atexit` runs, but deleting a sandbox there needs one to look up a host."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if threading.main_thread().is_alive():
            return super().submit(function, *args, **kwargs)
        future: Future[T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


@functools.cache
def _survive_exit(loop: asyncio.AbstractEventLoop) -> None:
    """Once for each loop."""
    loop.set_default_executor(_ExitProofExecutor(thread_name_prefix="fleet-rlm-io"))
