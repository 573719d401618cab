"""When a failed request is tried again, and for how long."""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import tenacity

from fleet_rlm.errors import SandboxError

T = TypeVar("T")

Failure = Literal["unsent", "throttled", "cut", "unanswered", "server"]


class Unavailable(SandboxError):
    """A request failed in a way that may pass."""

    def __init__(self, message: str, failure: Failure = "server", retry_after: float = 0) -> None:
        super().__init__(message)
        self.failure = failure
        self.retry_after: float = retry_after

    @property
    def may_have_acted(self) -> bool:
        """Whether Daytona may have carried out the request all the same."""
        return self.failure not in ("unsent", "throttled")


@dataclass(frozen=True)
class Patience:
    """How long a request is tried for."""

    outage_seconds: float
    """How long to go on after a first failure. Being throttled is no outage."""
    deadline: float = math.inf
    connect_seconds: float = math.inf
    """A shorter limit for a server that takes no connection at all."""

    @property
    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def request_seconds(self) -> float:
        """The limit on one request: short enough that one which hangs leaves time for another."""
        return min(max(self.outage_seconds / 3, 1), 30)

    async def retry(self, request: Callable[[], Awaitable[T]], *, limited: bool = True) -> T:
        """Repeat a request that is safe to repeat. Streams and transfers, which take long, set their own limit."""
        failing_since = math.inf
        backoff = tenacity.wait_random_exponential(0.1, min=0.05, max=min(self.outage_seconds / 10, 5))

        def pause(state: tenacity.RetryCallState) -> float:
            return max(backoff(state), _error_of(state).retry_after)

        def give_up(state: tenacity.RetryCallState) -> bool:
            nonlocal failing_since
            failure, now = _error_of(state).failure, time.monotonic()
            failing_since = math.inf if failure == "throttled" else min(failing_since, now)
            allowed = min(self.outage_seconds, self.connect_seconds if failure == "unsent" else math.inf)
            return now - failing_since >= allowed or state.upcoming_sleep >= self.remaining

        async def attempt() -> T:
            try:
                async with asyncio.timeout(self.request_seconds if limited else None):
                    return await request()
            except TimeoutError as error:
                message = f"Daytona did not answer within {self.request_seconds:.3g} s"
                raise Unavailable(message, "unanswered") from error

        retry = tenacity.retry_if_exception_type(Unavailable)
        return await tenacity.AsyncRetrying(retry=retry, wait=pause, stop=give_up, reraise=True)(attempt)

    async def until(self, read: Callable[[], Awaitable[T | None]]) -> T:
        """Ask again until the answer is not None. The caller sets the time limit."""
        pause = 0.05
        while (answer := await self.retry(read)) is None:
            await asyncio.sleep(pause)
            pause = min(pause * 1.3, 1)
        return answer


def _error_of(state: tenacity.RetryCallState) -> Unavailable:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, Unavailable)
    return error


def account_patience(seconds: float, outage_seconds: float) -> Patience:
    """For making, listing and deleting sandboxes, where a wrong address should be reported soon."""
    return Patience(outage_seconds, time.monotonic() + seconds, connect_seconds=10)


async def all_pages(read: Callable[[str | None], Awaitable[Any]], patience: Patience) -> list[Any]:
    """The `items` of every page. `read` takes the `next_cursor` of the page before."""
    items, cursor = [], None
    while True:
        page = await patience.retry(functools.partial(read, cursor))
        items += page.items
        if not page.next_cursor or page.next_cursor == cursor:
            return items
        cursor = page.next_cursor
