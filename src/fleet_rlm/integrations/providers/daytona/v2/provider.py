"""Makes, lists and deletes sandboxes on an account."""

import contextlib
import functools
from collections.abc import Callable

from daytona import AsyncDaytona, DaytonaConfig
from daytona.v2 import AsyncSandbox
from daytona.v2 import errors as sdk

from fleet_rlm.errors import ConfigurationError, ImageError, SandboxError
from fleet_rlm.integrations.providers.daytona.retries import account_patience
from fleet_rlm.integrations.providers.daytona.sandbox import DaytonaSandbox
from fleet_rlm.integrations.providers.daytona.v2.account import Account, shared_account
from fleet_rlm.integrations.providers.daytona.v2.machine import V2Machine, request_deletion
from fleet_rlm.sandbox.labels import OURS
from fleet_rlm.sandbox.provider import Receiver, Sandbox, SandboxInfo
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.sandbox.threads import wait_for

FALLBACK_IMAGE = "python:3.12"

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

    def create(self, spec: SandboxSpec, receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        if spec.file_size_mib:
            raise ConfigurationError("Daytona cannot limit one file's size (file_size_mib). Use disk_mib for the disk.")
        account = wait_for(self._account())
        patience = account_patience(timeout, outage_seconds)

        def start(spec: SandboxSpec) -> Sandbox:
            machine = V2Machine(account, spec, self._region)
            sandbox = DaytonaSandbox(machine, receiver, lease_seconds=spec.lease_seconds, outage_seconds=outage_seconds)
            return sandbox.start(patience)

        if spec.image or spec.snapshot:
            return start(spec)
        if account.default_image_usable:
            try:
                return start(spec)
            except ImageError:
                if patience.remaining <= 0:
                    raise
        sandbox = start(spec.model_copy(update={"image": FALLBACK_IMAGE}))
        account.default_image_usable = False
        return sandbox

    def list_sandboxes(self) -> list[SandboxInfo]:
        return wait_for(self._list())

    def delete_sandbox(self, sandbox_id: str) -> None:
        wait_for(self._delete(sandbox_id))

    async def _account(self) -> Account:
        """Looked up on the shared loop, where two threads cannot both miss the cache."""
        return shared_account(*self._identity)

    async def _list(self) -> list[SandboxInfo]:
        account = await self._account()
        found: list[AsyncSandbox] = []
        async with account.sdk() as client:
            cursor = None
            while True:
                search = functools.partial(client.search, labels=OURS, limit=100, cursor=cursor)
                page = await account.call(search, _patience())
                found += page.items
                if not page.next_cursor or page.next_cursor == cursor:
                    break
                cursor = page.next_cursor
        return [
            SandboxInfo(sandbox.id, sandbox.state, dict(sandbox.labels or {}))
            for sandbox in found
            if _is_ours(sandbox) and sandbox.state not in ("destroying", "destroyed")
        ]

    async def _delete(self, sandbox_id: str) -> None:
        account = await self._account()
        async with account.sdk() as client:

            async def delete_if_ours() -> None:
                with contextlib.suppress(sdk.NotFoundError):
                    if not _is_ours(await client.get(sandbox_id)):
                        raise SandboxError(f"Sandbox {sandbox_id} was not made by fleet-rlm, so it is left alone.")
                    await request_deletion(client, sandbox_id)

            await account.call(delete_if_ours, _patience())


def _is_ours(sandbox: AsyncSandbox) -> bool:
    return OURS.items() <= (sandbox.labels or {}).items()
