"""What `DaytonaSandbox` needs from a line of Daytona's SDK."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from fleet_rlm.providers.daytona.retries import Patience

VOLUME_PATH = "/mnt/fleet-rlm"


def volume_environment(*, object_store: bool) -> dict[str, str]:
    """Tells the driver of a volume that is mounted at `VOLUME_PATH`."""
    return {"FLEET_RLM_VOLUME": VOLUME_PATH, "FLEET_RLM_VOLUME_KIND": "objects" if object_store else "folder"}


@dataclass(frozen=True)
class Output:
    data: bytes
    """Empty for output that is skipped because an earlier stream gave it: the stream is alive."""
    is_stderr: bool


@dataclass(frozen=True)
class Gap:
    """Output was lost here."""


@dataclass(frozen=True)
class Exit:
    status: str


class Machine(Protocol):
    """One sandbox with one process. Methods run on the shared loop and raise only our errors.

    A method that is given a `Patience` retries by itself. The others try once, raise `Unavailable` if another try
    may help, and are safe to repeat.
    """

    id: str
    environment: dict[str, str]
    """More for the driver's environment. It is read after `create`."""

    async def create(self, patience: Patience) -> None:
        """Return as soon as the sandbox exists, which is when its lease begins."""

    async def wait_until_started(self, patience: Patience) -> None: ...

    async def launch(self, argv: list[str], env: dict[str, str]) -> None:
        """Start the process, unless an earlier try did. Raise `ImageError` if its program cannot be run."""

    async def touch(self) -> None:
        """Make a cheap request on the way that writes take, to open a connection or keep it warm."""

    async def write(self, data: bytes) -> None:
        """Write ASCII to the process's stdin. That it has ended is for `read` to report."""

    def read(self) -> AsyncGenerator[Output | Gap | Exit, None]:
        """Follow the output from where the last call stopped. `Exit` ends it for good."""

    async def renew_lease(self) -> None: ...

    async def detach(self, keep_seconds: int) -> dict[str, Any]:
        """Set the lease and `detached_labels`, then let go of the client. Return JSON data, with no secret."""

    async def attach(self, patience: Patience) -> None:
        """For a machine built from that data, in place of `create` and `launch`: set the lease and `owner_labels`.

        Raise `SandboxLost` if the sandbox is gone. On any failure, let go of the client: `delete` is not called.
        """

    async def upload(self, source: Path, path: str, on_progress: Callable[[int], None]) -> None:
        """`on_progress` takes the bytes sent so far."""

    async def download(self, path: str, target: Path, max_bytes: int, on_progress: Callable[[], None]) -> None: ...

    async def delete(self, patience: Patience) -> None:
        """Delete whatever `create` made, even if that call failed or was cancelled. Called once."""
