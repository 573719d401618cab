"""Makes, lists and deletes an account's sandboxes, volumes and snapshots."""

import contextlib
import functools
from collections.abc import Callable
from typing import Self

from daytona import AsyncDaytona, DaytonaConfig
from daytona.v2 import errors as sdk

from fleet_rlm.config.providers import DaytonaSettings
from fleet_rlm.errors import AuthenticationError, SandboxError
from fleet_rlm.integrations.providers.daytona import interpreter as patch_point
from fleet_rlm.providers.daytona.provider import BaseDaytonaProvider, blocking
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.v2 import images, volumes
from fleet_rlm.providers.daytona.v2.client import Client
from fleet_rlm.providers.daytona.v2.machine import V2Machine, request_deletion
from fleet_rlm.sandbox.labels import OURS, is_ours, require_ours
from fleet_rlm.sandbox.provider import Sandbox, SandboxInfo, SandboxRequest
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, default_recipe
from fleet_rlm.threads import wait_for


async def _list_sandboxes(client: Client, patience: Patience) -> list[SandboxInfo]:
    try:
        found = await client.all_pages(functools.partial(client.api.search, labels=OURS), patience)
    except SandboxError as error:
        if not isinstance(error.__cause__, sdk.SearchNotConfiguredError | sdk.NotFoundError):
            raise
        found = await client.all_pages(client.api.list, patience)  # no search here, so every sandbox is read
    return [
        SandboxInfo(sandbox.id, sandbox.state, dict(sandbox.labels or {}))
        for sandbox in found
        if is_ours(sandbox.labels) and sandbox.state not in ("destroying", "destroyed")
    ]


async def _delete_sandbox(client: Client, patience: Patience, sandbox_id: str) -> None:
    async def delete_if_ours() -> None:
        with contextlib.suppress(sdk.NotFoundError):
            require_ours(sandbox_id, (await client.api.get(sandbox_id)).labels)
            await request_deletion(client.api, sandbox_id)

    await client.call(delete_if_ours, patience)


class DaytonaProvider(BaseDaytonaProvider[Client]):
    """Daytona's cloud. A sandbox grows by itself up to the account's limits, so any size would only hold it down."""

    name = "daytona"
    list_sandboxes = blocking(_list_sandboxes)
    delete_sandbox = blocking(_delete_sandbox)
    list_volumes = blocking(volumes.names)
    delete_volume = blocking(volumes.delete)
    list_snapshots = blocking(images.list_all)
    find_snapshot = blocking(images.find)
    delete_snapshot = blocking(images.delete)
    _build = staticmethod(images.build)
    _machine = V2Machine

    def __init__(
        self,
        client_class: Callable[[DaytonaConfig], AsyncDaytona],
        api_key: str,
        api_url: str | None,
        region: str | None,
    ) -> None:
        super().__init__(Client, client_class, api_key, api_url, region=region)

    @classmethod
    def from_settings(cls, *, allow_unconfined: bool) -> Self:
        settings = DaytonaSettings.load(provider=cls.name)
        return cls(patch_point.AsyncDaytona, settings.key(), settings.daytona_v2_api_url, settings.daytona_target)

    def _create(self, request: SandboxRequest, patience: Patience) -> Sandbox:
        if request.spec.image or request.spec.snapshot:
            return self._start(request, patience)
        account, default = self._account, default_recipe().name
        if account.has_default_snapshot is None:
            # A key that may not read images can still make sandboxes. If it cannot, or time is up, the start says so.
            with contextlib.suppress(TimeoutError):
                found = None
                with contextlib.suppress(AuthenticationError):
                    found = wait_for(self._call(images.find, patience, default, late=TimeoutError()))
                account.has_default_snapshot = found is not None and found.state == "ready"
        if account.has_default_snapshot:
            if sandbox := self._start_if_usable(request, patience, snapshot=default):
                return sandbox
            account.has_default_snapshot = False
        if account.default_image_usable and (sandbox := self._start_if_usable(request, patience)):
            return sandbox
        sandbox = self._start(request, patience, image=DEFAULT_BASE_IMAGE)
        account.default_image_usable = False
        return sandbox
