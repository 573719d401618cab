"""What a process shares among all its sandboxes on one Daytona account."""

import contextlib
import functools
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from daytona import AsyncDaytona, DaytonaConfig
from daytona.v2 import ListResult, SandboxEventsConfig, SearchResult

from fleet_rlm.providers.daytona.clients import ClientPool
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.v2.translation import translated

if TYPE_CHECKING:
    from daytona import AsyncDaytonaV2Client

T = TypeVar("T")

_API_URL = "DAYTONA_V2_API_URL"
_environment_lock = threading.Lock()


class Account:
    def __init__(self, client_class: Callable[[DaytonaConfig], AsyncDaytona], api_key: str, api_url: str | None):
        self.clients = ClientPool(functools.partial(_build, client_class, api_key, api_url))
        self.translated = functools.partial(translated, api_key)
        self.has_default_snapshot: bool | None = None
        """None until the first start has looked."""
        self.default_image_usable = True

    @contextlib.asynccontextmanager
    async def sdk(self) -> AsyncIterator["AsyncDaytonaV2Client"]:
        user = object()
        shared = self.clients.join(user)
        try:
            yield (await shared.open()).v2
        finally:
            shared.leave(user)

    async def call(self, request: Callable[[], Awaitable[T]], patience: Patience) -> T:
        async def attempt() -> T:
            with self.translated():
                return await request()

        return await patience.retry(attempt)

    async def all_pages(
        self, request: Callable[..., Awaitable[ListResult[T] | SearchResult[T]]], patience: Patience
    ) -> list[T]:
        items: list[T] = []
        cursor = None
        while True:
            page = await self.call(functools.partial(request, limit=100, cursor=cursor), patience)
            items += page.items
            if not page.next_cursor or page.next_cursor == cursor:
                return items
            cursor = page.next_cursor


shared_account = functools.lru_cache(maxsize=32)(Account)
"""An account that drops out of this cache goes on working, and closes its clients like any other."""


def _build(client_class: Callable[[DaytonaConfig], AsyncDaytona], api_key: str, api_url: str | None) -> AsyncDaytona:
    config = DaytonaConfig(
        api_key=api_key,
        request_timeout=30,
        max_response_bytes=32 * 2**20,  # the most that a sandbox can make the SDK hold for one reply or event
        connection_pool_maxsize=1000,  # a stream or a write must never wait for a connection
        events=SandboxEventsConfig(enabled=False),  # a held request is quicker than opening a WebSocket
        shared_hub=False,
    )
    with translated(api_key), _api_url_in_environment(api_url):
        client = client_class(config)
        client.v2  # noqa: B018 - the first touch reads the address
    return client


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


def _forget_accounts() -> None:
    global _environment_lock
    _environment_lock = threading.Lock()
    shared_account.cache_clear()


os.register_at_fork(after_in_child=_forget_accounts)
