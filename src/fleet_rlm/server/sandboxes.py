"""Each user's own sandbox outside conversations. MCP runs code in it, and the volume is read through it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from dspy.primitives.code_interpreter import CodeInterpreterError

from fleet_rlm.errors import SandboxLost
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.runs.runlog import new_run_id
from fleet_rlm.server.access import Access
from fleet_rlm.server.auth import Identity
from fleet_rlm.server.config import MCPRuntimeConfig


@dataclass
class UserSandbox:
    """An interpreter, and who is using it."""

    interpreter: DaytonaInterpreter
    cell_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_run_code: bool = False
    files_id: str = field(default_factory=new_run_id)
    """The files that its cells make are saved as those of a run with this id."""
    holders: int = 0
    idle_timer: asyncio.TimerHandle | None = None


class Sandboxes:
    """At most one for each user, given back when it has been idle."""

    def __init__(self, config: MCPRuntimeConfig) -> None:
        self._config = config
        self._open: dict[Identity, UserSandbox] = {}
        self._closing: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def use(self, user: Identity) -> AsyncIterator[UserSandbox]:
        """The user's sandbox, started if need be. One that is lost or cannot start is not used again."""
        config = self._config
        if not (sandbox := self._open.get(user)):
            volume = Access(config, user).volume_name
            interpreter = DaytonaInterpreter(
                provider=config.provider, sandbox_spec=config.sandbox_spec, volume_name=volume
            )
            sandbox = self._open[user] = UserSandbox(interpreter)
        if sandbox.idle_timer:
            sandbox.idle_timer.cancel()
        sandbox.holders += 1
        has_started = False
        try:
            await sandbox.interpreter.astart()
            has_started = True
            yield sandbox
        except CodeInterpreterError as error:
            # One that could not start would keep the settings that it failed with.
            if (isinstance(error, SandboxLost) or not has_started) and self._open.get(user) is sandbox:
                self.release(user)
            raise
        finally:
            sandbox.holders -= 1
            if not sandbox.holders and self._open.get(user) is sandbox:
                sandbox.idle_timer = asyncio.get_running_loop().call_later(config.idle_seconds, self.release, user)

    def release(self, user: Identity) -> None:
        """Give the user's sandbox back, without waiting for that."""
        if sandbox := self._open.pop(user, None):
            if sandbox.idle_timer:
                sandbox.idle_timer.cancel()
            self._closing.add(task := asyncio.create_task(sandbox.interpreter.ashutdown()))
            task.add_done_callback(self._closing.discard)

    async def aclose(self) -> None:
        """Give all of them back, and wait for that."""
        for user in list(self._open):
            self.release(user)
        await asyncio.gather(*self._closing)
