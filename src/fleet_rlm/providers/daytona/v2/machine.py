"""One sandbox and its driver's process, in the calls of the v2 SDK."""

import asyncio
import base64
import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from daytona.v2 import DISABLED, AsyncProcessHandle, AsyncSandbox, Resources, VolumeMount, WaitResult
from daytona.v2 import errors as sdk

from fleet_rlm.errors import ConfigurationError, SandboxError, SandboxLost
from fleet_rlm.providers.daytona.clients import Account
from fleet_rlm.providers.daytona.machine import VOLUME_PATH, Exit, Gap, Machine, Output
from fleet_rlm.providers.daytona.retries import Patience, Unavailable
from fleet_rlm.providers.daytona.specs import ranges_and_domains
from fleet_rlm.providers.daytona.v2 import images, volumes
from fleet_rlm.providers.daytona.v2.client import Client
from fleet_rlm.providers.daytona.v2.translation import ImageAbsent, ProxyRefusal
from fleet_rlm.providers.shipping import unusable_python
from fleet_rlm.sandbox.labels import detached_labels, owner_labels
from fleet_rlm.sandbox.spec import SandboxSpec

if TYPE_CHECKING:
    from daytona import AsyncDaytonaV2Client

_PROCESS_NAME = "fleet-rlm-driver"


class V2Machine(Machine[Client]):
    """The driver is a named process, whose output is read from a cursor."""

    _sandbox: AsyncSandbox
    _process: AsyncProcessHandle
    _image: str | None
    _idempotency_key: str
    _mounts: list[VolumeMount] | None = None
    _may_run = False
    _process_id = ""
    _cursor: str | None = None

    @classmethod
    def at(cls, account: Account[Client], address: dict[str, Any]) -> Self:
        match address:
            case {
                "sandbox": str(id),
                "process": str(process),
                "cursor": str() | None as cursor,
                "lease_seconds": int(lease),
            }:
                machine = cls(account, SandboxSpec(lease_seconds=lease))
                machine.id, machine._process_id, machine._cursor = id, process, cursor
                return machine
        raise ConfigurationError("This is not a handle of the daytona provider.")

    async def create(self, patience: Patience) -> None:
        if self._volume_name:
            volume = await volumes.prepare(self._client, patience, self._volume_name)
            self._mounts = [VolumeMount(volume_id=volume.id, mount_path=VOLUME_PATH)]
            self.volume_kind = "folder" if volume.type == "disk" else "objects"
        self._image = images.registered_name(self.spec.image) if self.spec.image else self.spec.snapshot
        self._idempotency_key = str(uuid.uuid4())
        try:
            await patience.retry(self._create)
        except ImageAbsent:
            if not self._image:
                raise
            await images.prepare(self._client, patience, self._image, self._region, self.spec.image)
            self._idempotency_key = str(uuid.uuid4())  # the old one may replay the refusal
            await patience.retry(self._create)

    async def _request_sandbox(self) -> None:
        spec, doubted_before = self.spec, self._may_exist
        self._may_exist = True
        try:
            with self._client.translated():
                try:
                    self._sandbox = await self._client.api.create(
                        self._image,
                        env=spec.env,
                        labels={**spec.labels, **owner_labels()},
                        resources=_resources(spec),
                        volumes=self._mounts,
                        lifecycle_policy={
                            "timeout_seconds": spec.lease_seconds,
                            "on_timeout": "delete",
                            "idle_expiry_seconds": DISABLED,  # or the project's default could end a quiet run
                        },
                        region=self._region,
                        idempotency_key=self._idempotency_key,
                        wait_seconds=1,  # enough for a quick boot, too little for the SDK's own retries
                        **_network_option(spec.network),
                    )
                except sdk.SandboxTerminalStateError as error:
                    self.id = error.sandbox_id
                    raise
        except Exception as error:
            self._may_exist = doubted_before or (isinstance(error, Unavailable) and error.may_have_acted)
            raise
        self.id = self._sandbox.id

    async def wait_until_started(self, patience: Patience) -> None:
        while self._sandbox.state != "started":
            try:
                with self._client.translated(self.id):
                    await self._sandbox.wait(timeout=patience.request_seconds)
            except Unavailable:  # that wait hides failures by retrying them, so a plain read judges
                await self._client.call(self._sandbox.refresh_data, patience)
        if self.spec.network not in (None, True):
            await self._client.call(self._require_network_policy, patience)

    async def _require_network_policy(self) -> None:
        """Daytona tells the rules that it has accepted from those that are in force."""
        policy = await self._sandbox.get_network_policy()
        if policy.error or not policy.desired:
            raise ConfigurationError(f"Daytona did not apply SandboxSpec.network: {policy.error or 'it was ignored'}")
        if not (policy.applied and policy.applied.block_all):
            raise Unavailable(f"Daytona has not applied SandboxSpec.network: its status is {policy.status}.")

    async def launch(self, argv: list[str], env: dict[str, str]) -> None:
        processes = self._sandbox.process
        with self._client.translated(self.id):
            if self._may_run and (found := (await processes.list(name=_PROCESS_NAME)).items):
                self._process = processes.connect(found[0].id)
                return
            self._may_run = True
            try:
                self._process = await processes.start(
                    argv=argv, env=env, name=_PROCESS_NAME, stdin="open", keep_logs="until_cleanup"
                )
            except sdk.NameConflictError as error:
                raise Unavailable("An earlier request has just started the driver") from error
            except sdk.ProcessStartFailedError as error:
                raise unusable_python(f"it has no python3 ({error.message}).") from error

    async def write(self, data: bytes) -> None:
        assert self._shared
        self._shared.note_use(self, self.touch)
        async with self._through_proxy():
            with contextlib.suppress(sdk.ProcessTerminalError, sdk.StdinClosedError):
                await self._process.write_stdin(data.decode("ascii"))  # bytes would grow by a third, as base64

    async def touch(self) -> None:
        with self._client.translated(self.id):
            await self._sandbox.process.list(name=_PROCESS_NAME)

    async def read(self) -> AsyncGenerator[Output | Gap | Exit, None]:
        async with self._through_proxy():
            try:
                async for event in self._process.stream_logs(cursor=self._cursor, encoding="base64"):
                    self._cursor = event.cursor
                    if event.type == "log" and event.frame.channel in ("stdout", "stderr"):
                        yield Output(base64.b64decode(event.frame.data), is_stderr=event.frame.channel == "stderr")
                    elif event.type == "warning":
                        yield Gap()
            except sdk.CursorExpiredError as error:
                self._cursor = error.first_available_cursor
                yield Gap()
            else:
                yield Exit(_describe(await self._process.wait(timeout=5)))

    @contextlib.asynccontextmanager
    async def _through_proxy(self) -> AsyncIterator[None]:
        """After the host has slept for hours, the token has expired too, and only the API can say what is wrong."""
        try:
            with self._client.translated(self.id):
                yield
        except ProxyRefusal:
            with contextlib.suppress(Unavailable), self._client.translated(self.id):
                await self._sandbox.refresh_data()
            if self._sandbox.state != "started":
                raise self._gone() from None
            raise

    def _gone(self) -> SandboxLost:
        return SandboxLost(f"The sandbox is gone: {self.id} was deleted, or its lease ended.")

    async def renew_lease(self) -> None:
        with self._changing():
            await self._sandbox.update_lifecycle_policy(timeout_seconds=self.spec.lease_seconds)

    async def detach(self, keep_seconds: int) -> dict[str, Any]:
        await self._hand_to(detached_labels(), keep_seconds)
        lease = self.spec.lease_seconds
        return {"sandbox": self.id, "process": self._process.id, "cursor": self._cursor, "lease_seconds": lease}

    async def attach(self, patience: Patience) -> None:
        async def take_over() -> None:
            with self._client.translated(self.id):
                self._sandbox = await self._client.api.get(self.id)
                self._process = self._sandbox.process.connect(self._process_id)
            if self._sandbox.state != "started":
                raise SandboxLost(f"The sandbox is {self._sandbox.state}.")
            await self._hand_to(owner_labels(), self.spec.lease_seconds)

        await patience.retry(take_over)

    async def _hand_to(self, owner: dict[str, str], lease_seconds: int) -> None:
        with self._changing():
            await self._sandbox.set_labels({**(self._sandbox.labels or self.spec.labels), **owner})
            await self._sandbox.update_lifecycle_policy(timeout_seconds=lease_seconds)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """To a change of lease or labels, a sandbox that is deleted or being deleted answers `CONFLICT`."""
        with self._client.translated(self.id):
            try:
                yield
            except sdk.ConflictError as error:
                if error.code != "CONFLICT":
                    raise
                raise self._gone() from None

    async def upload(self, source: Path, path: str, on_progress: Callable[[int], None]) -> None:
        with self._client.translated(self.id):
            # Atomic, since an attempt that was given up may still be writing.
            await self._sandbox.fs.upload_file(source, path, atomic=True, on_progress=lambda sent, _: on_progress(sent))

    async def download(self, path: str, target: Path, max_bytes: int, on_progress: Callable[[], None]) -> None:
        too_large = asyncio.Event()

        def check_size(received: int, total: int | None) -> None:
            on_progress()
            if max(received, total or 0) > max_bytes:
                too_large.set()

        with self._client.translated(self.id), contextlib.suppress(sdk.TransferCancelledError):
            await self._sandbox.fs.download_file(path, target, on_progress=check_size, cancel=too_large)
        if too_large.is_set():
            raise SandboxError(f"The sandbox sent a file of more than {max_bytes:,} bytes.")

    async def _delete(self, patience: Patience) -> None:
        if self._may_exist and not self.id:
            try:
                await patience.retry(self._create)  # the same key gives the same sandbox
            except SandboxError as error:
                if isinstance(error, Unavailable):
                    raise
        if self.id:
            await self._client.call(lambda: request_deletion(self._client.api, self.id), patience)


async def request_deletion(client: "AsyncDaytonaV2Client", sandbox_id: str) -> None:
    """Return once Daytona has accepted. Teardown can take minutes, and the SDK reads a wait of 0 as "for ever"."""
    try:
        with contextlib.suppress(sdk.NotFoundError, sdk.GoneError):
            await client.delete(sandbox_id, timeout=1e-9)
    except sdk.RequestTimeoutError as error:
        if error.source != "SDK":
            raise


def _resources(spec: SandboxSpec) -> Resources:
    """Daytona's plain sizes only reserve. Our memory and disk are limits too, as memory is offline."""
    memory, disk = spec.memory_mib, spec.disk_mib
    return Resources(cpu=spec.cpu, memory_mib=memory, memory_max_mib=memory, disk_mib=disk, disk_max_mib=disk)


def _network_option(network: bool | tuple[str, ...] | None) -> dict[str, Any]:
    """Left out, the policy is the platform's default."""
    if network is None:
        return {}
    if isinstance(network, bool):
        return {"network_policy": {"block_all": not network}}
    cidrs, domains = ranges_and_domains(network)
    return {"network_policy": {"block_all": True, "allow_cidrs": cidrs, "allow_domains": domains}}


def _describe(result: WaitResult) -> str:
    if result.signal:
        return f"was killed by {result.signal}"
    return f"exited with status {result.exit_code}" if result.exit_code is not None else f"ended ({result.reason})"
