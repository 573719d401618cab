"""What a provider must do: make a machine, run the driver on it, and carry bytes and files.

Everything else (cells, tools, git, commands) goes through the driver, so it is the same everywhere. Methods block, may
be called from any thread, and raise only errors of `fleet_rlm.errors`.

Volumes, snapshots and detaching are optional: a provider has them if it has their methods. The functions at the end
are the one place that refuses them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import IO, Any, Protocol, Self, runtime_checkable

from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.sandbox.archives import Entry, OnUnreadable
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe
from fleet_rlm.sandbox.spec import SandboxSpec

_ENDS_WITH_HOST = "A sandbox of the {} provider ends with its host, so {}. Use Daytona."


class Receiver(Protocol):
    """Takes what the driver writes. Its methods return quickly, and may call `Sandbox.send`."""

    def feed(self, data: bytes) -> None:
        """More of the driver's stdout, split anywhere. Empty while earlier output is being replayed."""

    def resync(self) -> None:
        """Some of that output was lost: have the driver send it again."""

    def end(self, error: SandboxError) -> None:
        """The driver or its sandbox is gone for good. The error holds the end of the driver's stderr."""


class Sandbox(Protocol):
    """One machine with the driver starting or running on it.

    The driver is `driver.supervisor.main()`, imported as the package `_fleet_rlm`. It speaks ASCII lines on stdin and
    stdout, and keeps its folders under the path in the environment value `FLEET_RLM_ROOT`.
    """

    id: str
    isolation: str
    """The layers that hold, such as `daytona`, `landlock+seccomp` or `none`."""
    remote: bool
    """Whether bytes cross a network, so that compressing them can pay."""

    def send(self, lines: bytes) -> None:
        """Deliver whole lines to the driver's stdin at least once, in any order. Failure goes to `Receiver.end`."""

    def reconnect(self) -> None:
        """The driver has been silent for too long: open the output stream afresh, without waiting for it."""

    def put(
        self, name: str, chunks: Iterable[bytes], timeout: float, *, on_progress: Callable[[float], None] | None = None
    ) -> None:
        """Write the new file `$FLEET_RLM_ROOT/transfer/<name>`, without holding it in memory.

        `on_progress` takes the fraction sent, where sending is a step apart from reading the chunks.
        """

    def take(self, name: str, max_bytes: int, timeout: float) -> IO[bytes]:
        """Open the file `$FLEET_RLM_ROOT/transfer/<name>`, which the untrusted sandbox wrote."""

    def delete(self) -> None:
        """Destroy the sandbox. Safe to call twice, or when it is already gone."""


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox that carries our labels."""

    id: str
    state: str
    labels: dict[str, str]


@dataclass(frozen=True)
class SandboxRequest:
    """What `Provider.create` is asked for."""

    spec: SandboxSpec
    receiver: Receiver
    timeout: float
    outage_seconds: float
    volume_name: str | None = None
    """Given only to a provider that has `Volumes`."""
    _take_hello: Callable[[], bytes] = bytes
    """Saves Daytona a round trip: who calls this must write the line to stdin, straight after the driver."""


class Provider(ABC):
    """A place where sandboxes run. Give an instance as `provider=`, or list the class in `fleet_rlm.providers`."""

    name: str

    def __deepcopy__(self, memo: object) -> Self:
        """DSPy copies programs freely. The copies share a provider, and so its clients and locks."""
        return self

    @classmethod
    def from_settings(cls, *, allow_unconfined: bool) -> Self:
        """The provider as the environment and `.env` set it up."""
        return cls()

    @staticmethod
    def sizes_for(spec: SandboxSpec, memory_mib: int, input_mib: float) -> dict[str, int]:
        """Fields of the spec that make room for large inputs. None is needed where a sandbox grows by itself."""
        return {}

    @abstractmethod
    def create(self, request: SandboxRequest) -> Sandbox:
        """Make a sandbox and launch the driver. If this fails or is interrupted, nothing is left behind."""

    @abstractmethod
    def list_sandboxes(self) -> list[SandboxInfo]:
        """Ours, whichever process made them."""

    @abstractmethod
    def delete_sandbox(self, sandbox_id: str) -> None:
        """Destroy one of ours. One that is already gone is no error."""

    def check(self) -> str:
        """See that the provider answers, and say so for `fleet-rlm doctor`."""
        return f"{len(self.list_sandboxes())} of our sandboxes exist"


@runtime_checkable
class Volumes(Protocol):
    """A provider whose `create` mounts the request's volume, which it makes if need be.

    The driver finds its path in `FLEET_RLM_VOLUME`, and `FLEET_RLM_VOLUME_KIND` is `folder`, or `objects` for an object
    store, which has no rename.
    """

    def list_volumes(self) -> list[str]:
        """Their names."""

    def delete_volume(self, name: str) -> None:
        """Raises `SandboxError` if there is none of that name."""


@runtime_checkable
class Snapshots(Protocol):
    """A provider that builds snapshots, and starts sandboxes from them."""

    def list_snapshots(self) -> list[SnapshotInfo]:
        """All, in whatever state."""

    def find_snapshot(self, name: str) -> SnapshotInfo | None:
        """The one of that name, in whatever state."""

    def build_snapshot(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        """Return it when it is ready. One that is ready already is not built again; a failure is an `ImageError`."""

    def delete_snapshot(self, name: str) -> None:
        """Raises `ImageError` if there is none of that name."""


@runtime_checkable
class Attaching(Protocol):
    """A provider whose sandboxes are `Detachable`."""

    def attach(self, address: dict[str, Any], receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        """Take over a detached sandbox, whose driver still runs. Raises `SandboxLost` if it has expired."""


@runtime_checkable
class Detachable(Protocol):
    """A sandbox that can outlive its host."""

    def detach(self, keep_seconds: int) -> dict[str, Any]:
        """Let go of the sandbox, which then lasts this long. Returns JSON data, with no secret, for `attach`."""


@runtime_checkable
class Copying(Protocol):
    """A sandbox on the host's own disk, to which files go without an archive."""

    def copy(
        self,
        name: str,
        entries: Iterable[Entry],
        timeout: float,
        on_unreadable: OnUnreadable | None,
        on_read: Callable[[int], object],
    ) -> None:
        """Make the new folder `$FLEET_RLM_ROOT/transfer/<name>` of copies. `on_read` takes the size of each part."""


def with_volumes(provider: Provider) -> Volumes:
    """The provider, if it has volumes."""
    if isinstance(provider, Volumes):
        return provider
    raise ConfigurationError(f"The {provider.name} provider has no volumes.")


def with_snapshots(provider: Provider) -> Snapshots:
    """The provider, if it has snapshots."""
    if isinstance(provider, Snapshots):
        return provider
    raise ConfigurationError(f"The {provider.name} provider has no snapshots.")


def attaching(provider: Provider) -> Attaching:
    """The provider, if its sandboxes can be taken over."""
    if isinstance(provider, Attaching):
        return provider
    raise ConfigurationError(_ENDS_WITH_HOST.format(provider.name, "there is none to attach to"))


def detachable(sandbox: Sandbox, provider_name: str) -> Detachable:
    """The sandbox, if it can be let go of."""
    if isinstance(sandbox, Detachable):
        return sandbox
    raise ConfigurationError(_ENDS_WITH_HOST.format(provider_name, "it cannot be detached"))
