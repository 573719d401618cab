"""What the providers on both of Daytona's APIs do alike."""

import asyncio
import functools
import os
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from fleet_rlm.errors import ConfigurationError, ImageError, SandboxError
from fleet_rlm.providers.daytona.clients import Account, Sdk
from fleet_rlm.providers.daytona.machine import Machine
from fleet_rlm.providers.daytona.retries import Patience, account_patience
from fleet_rlm.providers.daytona.sandbox import DaytonaSandbox
from fleet_rlm.providers.shipping import NoAnswer
from fleet_rlm.sandbox.provider import Provider, Receiver, Sandbox, SandboxRequest
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe, default_recipe, without_colours
from fleet_rlm.threads import cancellable, shared_loop, wait_for

P = ParamSpec("P")
T = TypeVar("T")

_LINES_IN_ERROR = 10
_patience = functools.partial(account_patience, seconds=60, outage_seconds=30)
_accounts: dict[tuple[object, ...], Account[Any]] = {}


class BaseDaytonaProvider(Provider, Generic[Sdk]):
    """Starts and attaches to sandboxes, and lends the account's clients to the calls of one API."""

    _machine: type[Machine[Sdk]]
    _build: Callable[[Sdk, Patience, SnapshotRecipe, str | None, Callable[[str], object]], Awaitable[str | None]]
    """Takes the region and `on_log` last. Returns why the build failed, if it did."""

    def __init__(self, client: Callable[..., Sdk], *identity: object, region: str | None) -> None:
        self._new_client = functools.partial(client, *identity)
        self._identity = (client, *identity)
        self._region = region

    def create(self, request: SandboxRequest) -> Sandbox:
        if request.spec.python:
            raise ConfigurationError(
                "Daytona cannot use an environment of this machine (python). Give packages, an image or a snapshot, "
                "or choose the offline provider."
            )
        if request.spec.file_size_mib:
            raise ConfigurationError("Daytona cannot limit one file's size (file_size_mib). Use disk_mib for the disk.")
        return self._create(request, account_patience(request.timeout, request.outage_seconds))

    def attach(self, address: dict[str, Any], receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        sandbox = DaytonaSandbox(self._machine.at(self._account, address), receiver, outage_seconds)
        return sandbox.attach(account_patience(timeout, outage_seconds))

    def check(self) -> str:
        return f"the key works; {super().check()}"

    def build_snapshot(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        """The build runs on the shared loop, and `on_log` on this thread: it may block, which nothing there may."""
        lines: SimpleQueue[str | None] = SimpleQueue()
        last_lines: deque[str] = deque(maxlen=_LINES_IN_ERROR)
        late = ImageError(f"The snapshot {recipe.name!r} was not ready in time. Build it again to wait for it.")
        build = self._call(self._build, _patience(seconds=timeout), recipe, self._region, lines.put, late=late)
        building = asyncio.run_coroutine_threadsafe(build, shared_loop())
        building.add_done_callback(lambda _: lines.put(None))
        try:
            with cancellable(building.cancel):
                while (line := lines.get()) is not None:
                    last_lines.append(without_colours(line))
                    on_log(line)
                cause = building.result()
        finally:
            building.cancel()
        if cause:
            raise ImageError("\n".join([f"The snapshot {recipe.name!r} could not be built: {cause}", *last_lines]))
        if recipe.name == default_recipe().name:
            self._account.has_default_snapshot = True
        return SnapshotInfo(recipe.name, "ready")

    @abstractmethod
    def _create(self, request: SandboxRequest, patience: Patience) -> Sandbox:
        """Choose what the sandbox starts from, and `_start` it."""

    def _start(self, request: SandboxRequest, patience: Patience, **source: str) -> Sandbox:
        spec = request.spec.model_copy(update=source)
        machine = self._machine(self._account, spec, self._region, request.volume_name)
        return DaytonaSandbox(machine, request.receiver, request.outage_seconds).start(patience, request._take_hello())

    def _start_if_usable(self, request: SandboxRequest, patience: Patience, **source: str) -> Sandbox | None:
        try:
            return self._start(request, patience, **source)
        except ImageError as error:
            if patience.remaining <= 0 or isinstance(error, NoAnswer):
                raise
            return None

    @property
    def _account(self) -> Account[Sdk]:
        """A forked child gets its own, and keeps its parent's: collecting those would close their connections."""
        return _accounts.setdefault((*self._identity, os.getpid()), Account(self._new_client))

    async def _call(
        self, work: Callable[..., Awaitable[T]], patience: Patience, *arguments: object, late: Exception | None = None
    ) -> T:
        """`work(client, patience, *arguments)`, with a borrowed client and before the deadline."""
        shared = self._account.join(user := object())
        try:
            async with asyncio.timeout(patience.remaining):
                return await work(await shared.open(), patience, *arguments)
        except TimeoutError:
            raise late or SandboxError("The request timed out: Daytona did not answer in time.") from None
        finally:
            shared.leave(user)


def blocking(work: Callable[Concatenate[Sdk, Patience, P], Awaitable[T]]) -> Callable[Concatenate[Any, P], T]:
    """A provider's method that gives `work` a client and the usual patience, and waits for it."""

    def method(provider: BaseDaytonaProvider[Sdk], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for(provider._call(functools.partial(work, **kwargs), _patience(), *args))

    return method
