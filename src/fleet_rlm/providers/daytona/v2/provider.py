"""Makes, lists and deletes an account's sandboxes, volumes and snapshots."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from daytona import AsyncDaytona, DaytonaConfig
from daytona.v2 import errors as sdk

from fleet_rlm.errors import AuthenticationError, ImageError, SandboxError
from fleet_rlm.providers.daytona.builds import wait_for_build
from fleet_rlm.providers.daytona.retries import Patience, account_patience
from fleet_rlm.providers.daytona.sandbox import DaytonaSandbox
from fleet_rlm.providers.daytona.shipping import NoAnswer
from fleet_rlm.providers.daytona.specs import refuse_file_size
from fleet_rlm.providers.daytona.v2 import volumes
from fleet_rlm.providers.daytona.v2.account import Account, shared_account
from fleet_rlm.providers.daytona.v2.images import Images
from fleet_rlm.providers.daytona.v2.machine import V2Machine, request_deletion
from fleet_rlm.sandbox.labels import OURS, is_ours
from fleet_rlm.sandbox.provider import Receiver, Sandbox, SandboxInfo
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, SnapshotInfo, SnapshotRecipe, default_recipe
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.threads import wait_for

_patience = functools.partial(account_patience, seconds=60, outage_seconds=30)


class DaytonaProvider:
    name = "daytona"

    def __init__(
        self,
        *,
        client_class: Callable[[DaytonaConfig], AsyncDaytona],
        api_key: str,
        api_url: str | None,
        region: str | None,
    ) -> None:
        self._identity = (client_class, api_key, api_url)
        self._region = region

    def create(
        self,
        spec: SandboxSpec,
        receiver: Receiver,
        *,
        timeout: float,
        outage_seconds: float,
        volume_name: str | None = None,
    ) -> Sandbox:
        refuse_file_size(spec)
        account, patience = self._account(), account_patience(timeout, outage_seconds)

        def start(**source: str) -> Sandbox:
            machine = V2Machine(account, spec.model_copy(update=source), self._region, volume_name)
            sandbox = DaytonaSandbox(machine, receiver, lease_seconds=spec.lease_seconds, outage_seconds=outage_seconds)
            return sandbox.start(patience)

        def start_if_usable(**source: str) -> Sandbox | None:
            try:
                return start(**source)
            except ImageError as error:
                if patience.remaining <= 0 or isinstance(error, NoAnswer):
                    raise
                return None

        if spec.image or spec.snapshot:
            return start()
        if account.has_default_snapshot is None:
            wait_for(self._look_for_default_snapshot(account, default_recipe().name, patience))
        if account.has_default_snapshot:
            if sandbox := start_if_usable(snapshot=default_recipe().name):
                return sandbox
            account.has_default_snapshot = False
        if account.default_image_usable and (sandbox := start_if_usable()):
            return sandbox
        sandbox = start(image=DEFAULT_BASE_IMAGE)
        account.default_image_usable = False
        return sandbox

    def attach(self, address: dict[str, Any], receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        machine = V2Machine.at(self._account(), address)
        lease_seconds = address["lease_seconds"]
        sandbox = DaytonaSandbox(machine, receiver, lease_seconds=lease_seconds, outage_seconds=outage_seconds)
        return sandbox.attach(account_patience(timeout, outage_seconds))

    def list_sandboxes(self) -> list[SandboxInfo]:
        return wait_for(_list_sandboxes(self._account()))

    def delete_sandbox(self, sandbox_id: str) -> None:
        wait_for(_delete_sandbox(self._account(), sandbox_id))

    def list_volumes(self) -> list[str]:
        return wait_for(volumes.list_volumes(self._account(), _patience()))

    def delete_volume(self, name: str) -> None:
        wait_for(volumes.delete_volume(self._account(), name, _patience()))

    def list_snapshots(self) -> list[SnapshotInfo]:
        return wait_for(self._images(_patience()).all())

    def find_snapshot(self, name: str) -> SnapshotInfo | None:
        return wait_for(self._images(_patience()).find(name))

    def build_snapshot(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        built = wait_for_build(functools.partial(self._images(_patience(seconds=timeout)).build, recipe), on_log)
        if built.name == default_recipe().name:
            self._account().has_default_snapshot = True
        return built

    def delete_snapshot(self, name: str) -> None:
        wait_for(self._images(_patience()).delete(name))

    def _account(self) -> Account:
        """Looked up on the shared loop, where two threads cannot both miss the cache."""

        async def look_up() -> Account:
            return shared_account(*self._identity)

        return wait_for(look_up())

    def _images(self, patience: Patience) -> Images:
        return Images(self._account(), self._region, patience)

    async def _look_for_default_snapshot(self, account: Account, name: str, patience: Patience) -> None:
        """A key that may not read images can still make sandboxes. If it cannot, or time is up, the start says so."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience.remaining):
                found = None
                with contextlib.suppress(AuthenticationError):
                    found = await Images(account, self._region, patience).find(name)
                account.has_default_snapshot = found is not None and found.state == "ready"


async def _list_sandboxes(account: Account) -> list[SandboxInfo]:
    async with account.sdk() as client:
        try:
            found = await account.all_pages(functools.partial(client.search, labels=OURS), _patience())
        except SandboxError as error:
            if not isinstance(error.__cause__, sdk.SearchNotConfiguredError | sdk.NotFoundError):
                raise
            found = await account.all_pages(client.list, _patience())  # no search here, so every sandbox is read
    return [
        SandboxInfo(sandbox.id, sandbox.state, dict(sandbox.labels or {}))
        for sandbox in found
        if is_ours(sandbox.labels) and sandbox.state not in ("destroying", "destroyed")
    ]


async def _delete_sandbox(account: Account, sandbox_id: str) -> None:
    async with account.sdk() as client:

        async def delete_if_ours() -> None:
            with contextlib.suppress(sdk.NotFoundError):
                if not is_ours((await client.get(sandbox_id)).labels):
                    raise SandboxError(f"Sandbox {sandbox_id} was not made by fleet-rlm, so it is left alone.")
                await request_deletion(client, sandbox_id)

        await account.call(delete_if_ours, _patience())
