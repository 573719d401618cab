"""One sandbox and its driver's process, in the calls of the 0.x API."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from pathlib import Path
from typing import Any, Self

import aiohttp
from daytona_api_client_async import CreateSandbox, SandboxLabels, SandboxVolume
from daytona_toolbox_api_client_async import FileSystemApi
from pydantic import BaseModel, PositiveInt, ValidationError

from fleet_rlm.errors import AuthenticationError, ConfigurationError, ImageError, SandboxError, SandboxLost
from fleet_rlm.providers.daytona.clients import Account
from fleet_rlm.providers.daytona.machine import VOLUME_PATH, Exit, Gap, Machine, Output
from fleet_rlm.providers.daytona.retries import Patience, Unavailable
from fleet_rlm.providers.daytona.v0 import replies, sandboxes, volumes
from fleet_rlm.providers.daytona.v0.client import Client
from fleet_rlm.providers.daytona.v0.command import SessionCommand
from fleet_rlm.providers.daytona.v0.specs import creation, minutes, require_network_policy
from fleet_rlm.providers.daytona.v0.translation import FAILED_TO_START, Refused, gone, ignoring, lost_if_absent
from fleet_rlm.sandbox.labels import detached_labels, owner_labels
from fleet_rlm.sandbox.spec import SandboxSpec

_CHUNK_BYTES = 2**18
_SECOND_OPINION_SECONDS = 5
_DOWN = ("stopping", "stopped", "archiving", "archived")
_PROXY_REFUSALS = (307, 400)
"""Besides a refusal of the key, in place of which older releases redirect to their login."""


class Address(BaseModel):
    """Where a detached driver is. It names no host, so a handle cannot choose where the key goes."""

    sandbox_id: str
    session_id: str
    command_id: str
    lease_seconds: PositiveInt


class V0Machine(Machine[Client]):
    """The driver is a command in a session, which is reached through Daytona's proxy."""

    _body: CreateSandbox
    _address: Address
    _sandbox: replies.Sandbox
    _command: SessionCommand
    _files: FileSystemApi
    _toolbox_url: str

    @classmethod
    def at(cls, account: Account[Client], address: dict[str, Any]) -> Self:
        try:
            known = Address.model_validate(address)
        except ValidationError:
            raise ConfigurationError("This is not a handle from detach() on daytona-v0.") from None
        machine = cls(account, SandboxSpec(lease_seconds=known.lease_seconds))
        machine.id, machine._address = known.sandbox_id, known
        return machine

    async def create(self, patience: Patience) -> None:
        body = self._body = creation(self.spec, self._region)
        if self._volume_name:
            volume_id = await volumes.prepare(self._client, patience, self._volume_name)
            body.volumes = [SandboxVolume(volume_id=volume_id, mount_path=VOLUME_PATH)]
            self.volume_kind = "objects"
        try:
            await patience.retry(self._create)
        except Refused as error:
            if "snapshot" in error.said.lower():
                raise ImageError(f"Daytona cannot use the image or snapshot: {error.said}") from error
            if error.said.startswith((FAILED_TO_START, "No available runners")):
                raise SandboxError(f"Daytona could not start a sandbox: {error.said}") from error
            hint = " Check DAYTONA_API_URL, which usually ends with /api." if error.status == 404 else ""
            raise ConfigurationError(f"Daytona refused the settings: {error.said}{hint}") from error
        require_network_policy(body, self._sandbox)

    async def _request_sandbox(self) -> None:
        doubted_before, self._may_exist = self._may_exist, True
        try:
            request = self._client.sandboxes.create_sandbox_without_preload_content(self._body)
            self._sandbox = await self._client.fetch(replies.Sandbox, request)
        except (SandboxError, ConfigurationError) as error:
            self._may_exist = doubted_before or _may_have_created(error)
            if not doubted_before or isinstance(error, Unavailable):
                raise
            try:  # an earlier try may have taken the name, or the last of the quota
                self._sandbox = await sandboxes.get(self._client, str(self._body.name))
            except Refused:
                raise error from None
        self.id = self._sandbox.id

    async def wait_until_started(self, patience: Patience) -> None:
        async def started() -> bool | None:
            await self._refresh()
            return self._sandbox.state == "started" or None

        if self._sandbox.state != "started":
            await patience.until(started)
        self._open_toolbox()

    async def launch(self, argv: list[str], env: dict[str, str]) -> None:
        async with self._through_proxy():
            await self._command.start(argv, env)

    async def touch(self) -> None:
        with contextlib.suppress(ConfigurationError):  # `launch` reports it
            await self._command.touch()

    async def write(self, data: bytes) -> None:
        with lost_if_absent(self.id):
            async with self._through_proxy():
                await self._command.write(data)

    async def read(self) -> AsyncGenerator[Output | Gap | Exit, None]:
        with lost_if_absent(self.id):
            async with self._through_proxy(), contextlib.aclosing(self._command.read()) as events:
                async for event in events:
                    yield event

    async def renew_lease(self) -> None:
        await self._set_lease(self.spec.lease_seconds)

    async def detach(self, keep_seconds: int) -> dict[str, Any]:
        await self._set_labels(detached_labels())
        await self._set_lease(keep_seconds)
        return Address(
            sandbox_id=self.id,
            session_id=self._command.session_id,
            command_id=self._command.command_id,
            lease_seconds=self.spec.lease_seconds,
        ).model_dump()

    async def attach(self, patience: Patience) -> None:
        await patience.retry(self._refresh)
        self._open_toolbox(self._address.session_id, self._address.command_id)
        await patience.retry(self.renew_lease)
        await patience.retry(lambda: self._set_labels(owner_labels()))

    async def upload(self, source: Path, path: str, on_progress: Callable[[int], None]) -> None:
        """Uploads write in place, and one that was given up may still be writing. So each try has its own draft."""

        async def chunks() -> AsyncIterator[bytes]:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
                on_progress(file.tell())

        draft = f"{path}.{secrets.token_hex(4)}"
        async with self._through_proxy():
            with source.open("rb") as file:
                form = aiohttp.FormData({"files[0].path": draft})
                form.add_field("files[0].file", chunks(), filename="file")
                await self._client.send(self._client.http.post(f"{self._toolbox_url}/files/bulk-upload", data=form))
            with ignoring(409):  # an earlier try got this far
                await self._client.send(self._files.move_file_without_preload_content(draft, path))

    async def download(self, path: str, target: Path, max_bytes: int, on_progress: Callable[[], None]) -> None:
        request = self._files.download_file_without_preload_content(path)
        async with self._through_proxy(), self._client.stream(request) as content:
            with target.open("wb") as file:
                async for chunk in content.iter_any():
                    if file.tell() + len(chunk) > max_bytes:
                        raise SandboxError(f"The sandbox sent a file of more than {max_bytes:,} bytes.")
                    file.write(chunk)
                    on_progress()

    async def _delete(self, patience: Patience) -> None:
        if self.id or self._may_exist:
            await sandboxes.delete(self._client, patience, self.id or str(self._body.name))

    async def _refresh(self) -> None:
        with lost_if_absent(self.id):
            sandbox = self._sandbox = await sandboxes.get(self._client, self.id)
        if sandbox.state == "build_failed":
            raise ImageError(f"Daytona could not prepare the image: {sandbox.error_reason}")
        if sandbox.state == "error":
            raise SandboxError(f"The sandbox has failed: {sandbox.error_reason}")
        if sandbox.is_deleted or sandbox.state in _DOWN:
            raise gone(self.id, f"It is {sandbox.state}.")

    @contextlib.asynccontextmanager
    async def _through_proxy(self) -> AsyncIterator[None]:
        """The proxy refuses alike when a sandbox is gone and when it could not ask the API, so we ask the API."""
        try:
            yield
        except (Refused, AuthenticationError) as error:
            if isinstance(error, Refused) and error.status not in _PROXY_REFUSALS:
                raise
            if loss := await self._confirmed_loss():
                raise loss from error
            raise Unavailable(f"Daytona's proxy does not let requests through to the sandbox. {error}") from error

    async def _confirmed_loss(self) -> SandboxLost | None:
        try:
            async with asyncio.timeout(_SECOND_OPINION_SECONDS):
                with lost_if_absent(self.id):
                    sandbox = await sandboxes.get(self._client, self.id)
        except SandboxLost as loss:
            return loss
        except (SandboxError, TimeoutError):
            return None
        if sandbox.is_deleted or sandbox.state in (*_DOWN, "error"):
            return gone(self.id, f"Its state is {sandbox.state}. {sandbox.error_reason or ''}".strip())
        return None

    def _open_toolbox(self, session_id: str = "", command_id: str = "") -> None:
        url = self._toolbox_url = f"{self._sandbox.toolbox_proxy_url.rstrip('/')}/{self.id}"
        self._command = SessionCommand(self._client, url, session_id, command_id)
        self._files = FileSystemApi(self._client.at(url))

    async def _set_lease(self, seconds: int) -> None:
        """A sandbox stops, and so is deleted, this long after its last activity. Work inside it does not count."""
        api = self._client.sandboxes
        with lost_if_absent(self.id):
            await self._client.send(api.update_last_activity_without_preload_content(self.id))
            await self._client.send(api.set_autostop_interval_without_preload_content(self.id, minutes(seconds)))

    async def _set_labels(self, changes: dict[str, str]) -> None:
        labels = SandboxLabels(labels={**self._sandbox.labels, **changes})
        with lost_if_absent(self.id):
            await self._client.send(self._client.sandboxes.replace_labels_without_preload_content(self.id, labels))


def _may_have_created(error: Exception) -> bool:
    """A sandbox that fails to start is a 400 too. It stays until it is deleted, as only started ones expire."""
    if isinstance(error, Unavailable):
        return error.may_have_acted
    return isinstance(error, Refused) and error.status == 400
