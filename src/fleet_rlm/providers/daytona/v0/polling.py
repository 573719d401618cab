"""This API holds no request open until a state changes, so waiting is asking again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fleet_rlm.providers.daytona.retries import Patience

T = TypeVar("T")


async def until(read: Callable[[], Awaitable[T | None]], patience: Patience) -> T:
    """The first answer that is not None. The caller sets the time limit."""
    pause = 0.05
    while (answer := await patience.retry(read)) is None:
        await asyncio.sleep(pause)
        pause = min(pause * 1.3, 1)
    return answer
