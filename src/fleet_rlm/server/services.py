"""What a running server has, over HTTP or stdio, and one user's view of it."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fleet_rlm.config.concern import Concern
from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.server.access import Access
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.conversations.service import Conversations
from fleet_rlm.server.sandboxes import Sandboxes
from fleet_rlm.server.work import Work
from fleet_rlm.threads import in_thread

T = TypeVar("T")


class Services(NamedTuple):
    """All users share these."""

    conversations: Conversations
    sandboxes: Sandboxes
    work: Work
    trials: dict[type[Concern], tuple[Concern | None, str | None]]
    """The last test of the model and of the sandbox: the settings that it tried, and why it failed, if it did."""


@asynccontextmanager
async def open_services(config: MCPRuntimeConfig) -> AsyncIterator[Services]:
    """At its end, running turns are saved as interrupted, and the sandboxes are given back."""
    async with (
        aclosing(await Conversations.open(config)) as conversations,
        aclosing(Sandboxes(config)) as sandboxes,
        aclosing(Work(config)) as work,
    ):
        yield Services(conversations, sandboxes, work, {})


@dataclass(frozen=True)
class Caller(Access):
    """The user on whose behalf a route or an MCP tool runs."""

    services: Services

    async def in_thread(self, function: Callable[[], T]) -> T:
        """Call a blocking function, as one of the calls that this user may have running."""
        return await self.services.work.run(self.identity, lambda: in_thread(function))

    async def in_sandbox(self, function: Callable[[DaytonaSandboxSession], T]) -> T:
        """As `in_thread`, with the user's own sandbox, which is started if need be."""

        async def call() -> T:
            async with self.services.sandboxes.use(self.identity) as sandbox:
                return await in_thread(lambda: function(sandbox.interpreter.session))

        return await self.services.work.run(self.identity, call)
