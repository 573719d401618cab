"""The SDK's client, set up for many sandboxes at once."""

import contextlib
import functools
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from daytona import AsyncDaytona, DaytonaConfig
from daytona.v2 import ListResult, SandboxEventsConfig, SearchResult

from fleet_rlm.forks import in_forked_child
from fleet_rlm.providers.daytona.retries import Patience, all_pages
from fleet_rlm.providers.daytona.v2.translation import translated

T = TypeVar("T")

_API_URL = "DAYTONA_V2_API_URL"
_environment_lock = threading.Lock()


class Client:
    """`api` is the SDK's. Use it inside `translated()`, or through `call`."""

    def __init__(self, client_class: Callable[[DaytonaConfig], AsyncDaytona], api_key: str, api_url: str | None):
        config = DaytonaConfig(
            api_key=api_key,
            request_timeout=30,
            max_response_bytes=32 * 2**20,  # the most that a sandbox can make the SDK hold for one reply or event
            connection_pool_maxsize=1000,  # a stream or a write must never wait for a connection
            events=SandboxEventsConfig(enabled=False),  # a held request is quicker than opening a WebSocket
            shared_hub=False,
        )
        self.translated = functools.partial(translated, api_key)
        with self.translated(), _api_url_in_environment(api_url):
            self._sdk = client_class(config)
            self.api = self._sdk.v2  # the first touch reads the address

    async def call(self, request: Callable[[], Awaitable[T]], patience: Patience) -> T:
        """Make a request that is safe to repeat, and raise only our errors."""
        return await patience.retry(lambda: self._once(request))

    async def all_pages(
        self, request: Callable[..., Awaitable[ListResult[T] | SearchResult[T]]], patience: Patience
    ) -> list[T]:
        """Everything that one of the SDK's `list` or `search` methods gives."""
        return await all_pages(lambda cursor: self._once(lambda: request(limit=100, cursor=cursor)), patience)

    async def close(self) -> None:
        await self._sdk.close()

    async def _once(self, request: Callable[[], Awaitable[T]]) -> T:
        with self.translated():
            return await request()


@contextlib.contextmanager
def _api_url_in_environment(api_url: str | None) -> Iterator[None]:
    """The SDK takes its address from nowhere else."""
    with _environment_lock:
        before = os.environ.get(_API_URL)
        if api_url is None or api_url == before:
            yield
            return
        os.environ[_API_URL] = api_url
        try:
            yield
        finally:
            if before is None:
                os.environ.pop(_API_URL, None)
            else:
                os.environ[_API_URL] = before


def _renew_lock() -> None:
    global _environment_lock
    _environment_lock = threading.Lock()


in_forked_child(_renew_lock)
