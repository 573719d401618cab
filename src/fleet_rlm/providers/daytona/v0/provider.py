"""Sandboxes, volumes and snapshots on one deployment."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from pydantic import ValidationError

from fleet_rlm.errors import AuthenticationError, ConfigurationError, ImageError, SandboxError
from fleet_rlm.providers.daytona.builds import wait_for_build
from fleet_rlm.providers.daytona.clients import ClientPool
from fleet_rlm.providers.daytona.retries import Patience, account_patience
from fleet_rlm.providers.daytona.sandbox import DaytonaSandbox
from fleet_rlm.providers.daytona.shipping import NoAnswer
from fleet_rlm.providers.daytona.v0 import sandboxes, snapshots, volumes
from fleet_rlm.providers.daytona.v0.client import Client, is_cloud
from fleet_rlm.providers.daytona.v0.machine import Address, V0Machine
from fleet_rlm.providers.daytona.v0.specs import creation, refuse_domains
from fleet_rlm.sandbox.provider import Receiver, Sandbox, SandboxInfo
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, SnapshotInfo, SnapshotRecipe, default_recipe
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.threads import wait_for

T = TypeVar("T")

_patience = functools.partial(account_patience, seconds=60, outage_seconds=30)
_pools: dict[tuple[str, str | None, int], ClientPool[Client]] = {}


class DaytonaV0Provider:
    name = "daytona-v0"

    def __init__(self, *, api_key: str, api_url: str | None, target: str | None) -> None:
        # Daytona's own name for this API's address. Unlike DAYTONA_API_URL, it does not select the provider.
        self._identity = (api_key, api_url or os.environ.get("DAYTONA_V0_API_URL") or None)
        self._target = target

    def create(
        self,
        spec: SandboxSpec,
        receiver: Receiver,
        *,
        timeout: float,
        outage_seconds: float,
        volume_name: str | None = None,
    ) -> Sandbox:
        patience = account_patience(timeout, outage_seconds)

        def start(**source: str) -> Sandbox:
            body = creation(spec.model_copy(update=source), self._target)
            machine = V0Machine(self._clients, body, spec.lease_seconds, volume_name)
            sandbox = DaytonaSandbox(machine, receiver, lease_seconds=spec.lease_seconds, outage_seconds=outage_seconds)
            return sandbox.start(patience)

        asked = creation(spec, self._target)
        if not is_cloud(self._identity[1]):
            refuse_domains(asked)
        if asked.snapshot or asked.build_info:
            return start()
        with contextlib.suppress(AuthenticationError):  # a key need not be allowed to read snapshots
            ours = wait_for(self._call(snapshots.find, patience, default_recipe().name))
            if ours and ours.state == "ready":
                return start(snapshot=ours.name)
        try:
            return start()
        except ImageError as error:
            if patience.remaining <= 0 or isinstance(error, NoAnswer):
                raise
        return start(image=DEFAULT_BASE_IMAGE)

    def attach(self, address: dict[str, Any], receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        try:
            known = Address.model_validate(address)
        except ValidationError:
            raise ConfigurationError("This is not a handle from detach() on daytona-v0.") from None
        machine = V0Machine(self._clients, known, known.lease_seconds)
        sandbox = DaytonaSandbox(machine, receiver, lease_seconds=known.lease_seconds, outage_seconds=outage_seconds)
        return sandbox.attach(account_patience(timeout, outage_seconds))

    def list_sandboxes(self) -> list[SandboxInfo]:
        return self._run(sandboxes.list_ours)

    def delete_sandbox(self, sandbox_id: str) -> None:
        self._run(sandboxes.delete_if_ours, sandbox_id)

    def list_volumes(self) -> list[str]:
        return self._run(volumes.names)

    def delete_volume(self, name: str) -> None:
        self._run(volumes.delete, name)

    def list_snapshots(self) -> list[SnapshotInfo]:
        return self._run(snapshots.list_own)

    def find_snapshot(self, name: str) -> SnapshotInfo | None:
        return self._run(snapshots.find, name)

    def build_snapshot(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        late = ImageError(f"The snapshot {recipe.name!r} was not ready in time. Build it again to wait for it.")
        build = functools.partial(self._call, snapshots.build, _patience(seconds=timeout), recipe, self._target)
        return wait_for_build(functools.partial(build, late=late), on_log)

    def delete_snapshot(self, name: str) -> None:
        self._run(snapshots.delete, name)

    @property
    def _clients(self) -> ClientPool[Client]:
        """A forked child gets its own, and keeps its parent's: collecting those would close their connections."""
        return _pools.setdefault((*self._identity, os.getpid()), ClientPool(functools.partial(Client, *self._identity)))

    def _run(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        return wait_for(self._call(work, _patience(), *arguments))

    async def _call(
        self, work: Callable[..., Awaitable[T]], patience: Patience, *arguments: object, late: Exception | None = None
    ) -> T:
        """`work(client, patience, *arguments)`, with a borrowed client and before the deadline."""
        shared = self._clients.join(user := object())
        try:
            async with asyncio.timeout(patience.remaining):
                return await work(await shared.open(), patience, *arguments)
        except TimeoutError:
            raise late or SandboxError("The request timed out: Daytona did not answer in time.") from None
        finally:
            shared.leave(user)
