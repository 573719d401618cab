"""One sandbox and its driver's process, in the calls of the v2 SDK."""

import asyncio
import base64
import contextlib
import ipaddress
import uuid
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from daytona.v2 import DISABLED, AsyncProcessHandle, AsyncSandbox, Resources, WaitResult
from daytona.v2 import errors as sdk

from fleet_rlm.errors import SandboxError
from fleet_rlm.integrations.providers.daytona.clients import SharedClient
from fleet_rlm.integrations.providers.daytona.machine import Exit, Gap, Output
from fleet_rlm.integrations.providers.daytona.retries import Patience, Unavailable
from fleet_rlm.integrations.providers.daytona.shipping import unusable_python
from fleet_rlm.integrations.providers.daytona.v2.account import Account
from fleet_rlm.integrations.providers.daytona.v2.images import prepare_image, registered_name
from fleet_rlm.integrations.providers.daytona.v2.translation import ImageAbsent
from fleet_rlm.sandbox.labels import owner_labels
from fleet_rlm.sandbox.spec import SandboxSpec

if TYPE_CHECKING:
    from daytona import AsyncDaytona, AsyncDaytonaV2Client

_PROCESS_NAME = "fleet-rlm-driver"
_LATE_REPLY_SECONDS = 5


class V2Machine:
    _client: "AsyncDaytonaV2Client"
    _sandbox: AsyncSandbox
    _process: AsyncProcessHandle

    def __init__(self, account: Account, spec: SandboxSpec, region: str | None) -> None:
        self.id = ""
        self.environment: dict[str, str] = {}
        self._account = account
        self._spec = spec
        self._region = region
        self._image = registered_name(spec.image) if spec.image else spec.snapshot
        self._idempotency_key = str(uuid.uuid4())
        self._shared: SharedClient[AsyncDaytona] | None = None
        self._creating: asyncio.Task[None] | None = None
        self._may_exist = False
        self._may_run = False
        self._cursor: str | None = None

    async def create(self, patience: Patience) -> None:
        self._shared = self._account.clients.join(self)
        self._client = (await self._shared.open()).v2
        try:
            await patience.retry(self._create)
        except ImageAbsent:
            if not self._image:
                raise
            await prepare_image(self._account, self._image, self._spec.image, self._region, patience)
            self._idempotency_key = str(uuid.uuid4())  # the old one may replay the refusal
            await patience.retry(self._create)

    async def _create(self) -> None:
        """The request outlives a caller who gives up, so that `delete` can learn what it made."""
        if self._creating:
            self._creating.cancel()
        self._creating = asyncio.create_task(self._request_sandbox())
        self._creating.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._creating)

    async def _request_sandbox(self) -> None:
        spec, doubted_before = self._spec, self._may_exist
        self._may_exist = True
        try:
            with self._account.translated():
                try:
                    self._sandbox = await self._client.create(
                        self._image,
                        env=spec.env,
                        labels={**spec.labels, **owner_labels()},
                        resources=_resources(spec),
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
                with self._account.translated(self.id):
                    await self._sandbox.wait(timeout=patience.request_seconds)
            except Unavailable:  # that wait hides failures by retrying them, so a plain read judges
                await self._account.call(self._sandbox.refresh_data, patience)

    async def launch(self, argv: list[str], env: dict[str, str]) -> None:
        processes = self._sandbox.process
        with self._account.translated(self.id):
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
        with self._account.translated(self.id), contextlib.suppress(sdk.ProcessTerminalError, sdk.StdinClosedError):
            await self._process.write_stdin(data)

    async def touch(self) -> None:
        with self._account.translated(self.id):
            await self._sandbox.process.list(name=_PROCESS_NAME)

    async def read(self) -> AsyncGenerator[Output | Gap | Exit, None]:
        with self._account.translated(self.id):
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

    async def renew_lease(self) -> None:
        with self._account.translated(self.id):
            await self._sandbox.update_lifecycle_policy(timeout_seconds=self._spec.lease_seconds)

    async def upload(self, source: Path, path: str, on_progress: Callable[[int], None]) -> None:
        with self._account.translated(self.id):
            # Atomic, since an attempt that was given up may still be writing.
            await self._sandbox.fs.upload_file(source, path, atomic=True, on_progress=lambda sent, _: on_progress(sent))

    async def download(self, path: str, target: Path, max_bytes: int, on_progress: Callable[[], None]) -> None:
        too_large = asyncio.Event()

        def check_size(received: int, total: int | None) -> None:
            on_progress()
            if max(received, total or 0) > max_bytes:
                too_large.set()

        with self._account.translated(self.id), contextlib.suppress(sdk.TransferCancelledError):
            await self._sandbox.fs.download_file(path, target, on_progress=check_size, cancel=too_large)
        if too_large.is_set():
            raise SandboxError(f"The sandbox sent a file of more than {max_bytes:,} bytes.")

    async def delete(self, patience: Patience) -> None:
        try:
            if self._creating and not self.id:
                # Deleting frees the idempotency key, so a request still on its way would then make a new sandbox.
                await asyncio.wait([self._creating], timeout=min(_LATE_REPLY_SECONDS, patience.outage_seconds))
            if self._may_exist and not self.id:
                try:
                    await patience.retry(self._create)  # the same key gives the same sandbox
                except SandboxError as error:
                    if isinstance(error, Unavailable):
                        raise
            if self.id:
                await self._account.call(lambda: request_deletion(self._client, self.id), patience)
        finally:
            if self._creating:
                self._creating.cancel()
            if self._shared:
                self._shared.leave(self)


async def request_deletion(client: "AsyncDaytonaV2Client", sandbox_id: str) -> None:
    """Return once Daytona has accepted. Teardown can take minutes, and the SDK reads a wait of 0 as "for ever"."""
    try:
        with contextlib.suppress(sdk.NotFoundError, sdk.GoneError):
            await client.delete(sandbox_id, timeout=1e-9)
    except sdk.RequestTimeoutError as error:
        if error.source != "SDK":
            raise


def _resources(spec: SandboxSpec) -> Resources:
    """Daytona's plain sizes only reserve. Ours are limits too, as they are offline."""
    memory, disk = spec.memory_mib, spec.disk_mib
    return Resources(cpu=spec.cpu, memory_mib=memory, memory_max_mib=memory, disk_mib=disk, disk_max_mib=disk)


def _network_option(network: bool | tuple[str, ...] | None) -> dict[str, Any]:
    """Left out, the policy is the platform's default."""
    if network is None:
        return {}
    if isinstance(network, bool):
        return {"network_policy": {"block_all": not network}}
    cidrs, domains = [], []
    for entry in network:
        try:
            cidrs.append(str(ipaddress.ip_network(entry, strict=False)))
        except ValueError:
            domains.append(entry)
    return {"network_policy": {"block_all": True, "allow_cidrs": cidrs, "allow_domains": domains}}


def _describe(result: WaitResult) -> str:
    if result.signal:
        return f"was killed by {result.signal}"
    return f"exited with status {result.exit_code}" if result.exit_code is not None else f"ended ({result.reason})"
