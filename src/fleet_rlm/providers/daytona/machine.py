"""What `DaytonaSandbox` needs from a line of Daytona's SDK."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self

from fleet_rlm.providers.daytona.clients import Account, Sdk, SharedClient
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.sandbox.spec import SandboxSpec

VOLUME_PATH = "/mnt/fleet-rlm"
_LATE_REPLY_SECONDS = 5


@dataclass(frozen=True)
class Output:
    """Bytes that the process wrote."""

    data: bytes
    """Empty for output that is skipped because an earlier stream gave it: the stream is alive."""
    is_stderr: bool


@dataclass(frozen=True)
class Gap:
    """Output was lost here."""


@dataclass(frozen=True)
class Exit:
    """The process has ended."""

    status: str


class Machine(ABC, Generic[Sdk]):
    """One sandbox with one process. Methods run on the shared loop and raise only our errors.

    A method that is given a `Patience` retries by itself. The others try once, raise `Unavailable` if another try
    may help, and are safe to repeat.
    """

    _client: Sdk

    def __init__(
        self, account: Account[Sdk], spec: SandboxSpec, region: str | None = None, volume_name: str | None = None
    ) -> None:
        self.id = ""
        self.spec = spec
        self.volume_kind: str | None = None
        """For `FLEET_RLM_VOLUME_KIND`, once `create` has put a volume at `VOLUME_PATH`."""
        self._account = account
        self._region = region
        self._volume_name = volume_name
        self._shared: SharedClient[Sdk] | None = None
        self._creating: asyncio.Task[None] | None = None
        self._may_exist = False

    async def join(self) -> None:
        """Take one of the account's clients. This comes before `create` or `attach`."""
        self._shared = self._account.join(self)
        self._client = await self._shared.open()

    def leave(self) -> None:
        """Let go of the client."""
        if self._shared:
            self._shared.leave(self)

    async def delete(self, patience: Patience) -> None:
        """Delete whatever `create` made, even if that call failed or was cancelled, and leave. Called once."""
        try:
            if self._creating and not self.id:
                # Deleting frees the key or name that makes a sandbox unique, so a late request would make a new one.
                await asyncio.wait([self._creating], timeout=min(_LATE_REPLY_SECONDS, patience.outage_seconds))
            await self._delete(patience)
        finally:
            if self._creating:
                self._creating.cancel()
            self.leave()

    async def _create(self) -> None:
        """The request outlives a caller who gives up, so that `delete` can learn what it made."""
        if self._creating:
            self._creating.cancel()
        self._creating = asyncio.create_task(self._request_sandbox())
        self._creating.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._creating)

    @abstractmethod
    async def _request_sandbox(self) -> None:
        """Ask for the sandbox once. Set `id`, or on a failure `_may_exist`."""

    @abstractmethod
    async def _delete(self, patience: Patience) -> None:
        """Delete the sandbox, if it has an `id` or may exist."""

    @abstractmethod
    async def create(self, patience: Patience) -> None:
        """Return as soon as the sandbox exists, which is when its lease begins."""

    @abstractmethod
    async def wait_until_started(self, patience: Patience) -> None:
        """Return when it has booted."""

    @abstractmethod
    async def launch(self, argv: list[str], env: dict[str, str]) -> None:
        """Start the process, unless an earlier try did. Raise `ImageError` if its program cannot be run."""

    @abstractmethod
    async def touch(self) -> None:
        """Make a cheap request on the way that writes take, to open a connection or keep it warm."""

    @abstractmethod
    async def write(self, data: bytes) -> None:
        """Write ASCII to the process's stdin. That it has ended is for `read` to report."""

    @abstractmethod
    def read(self) -> AsyncGenerator[Output | Gap | Exit, None]:
        """Follow the output from where the last call stopped. `Exit` ends it for good."""

    @abstractmethod
    async def renew_lease(self) -> None:
        """Give the sandbox the spec's `lease_seconds` from now."""

    @abstractmethod
    async def detach(self, keep_seconds: int) -> dict[str, Any]:
        """Set the lease and `detached_labels`. Return JSON data, with no secret."""

    @classmethod
    @abstractmethod
    def at(cls, account: Account[Sdk], address: dict[str, Any]) -> Self:
        """The machine that gave this data as it was detached."""

    @abstractmethod
    async def attach(self, patience: Patience) -> None:
        """In place of `create` and `launch`: set the lease and `owner_labels`. Raise `SandboxLost` if it is gone."""

    @abstractmethod
    async def upload(self, source: Path, path: str, on_progress: Callable[[int], None]) -> None:
        """`on_progress` takes the bytes sent so far."""

    @abstractmethod
    async def download(self, path: str, target: Path, max_bytes: int, on_progress: Callable[[], None]) -> None:
        """Raise `SandboxError` once the file proves to be larger than `max_bytes`."""
