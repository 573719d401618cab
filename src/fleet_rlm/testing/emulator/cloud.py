"""The account: its images, volumes and sandboxes, and the clock on which their leases end."""

import asyncio
import itertools
import os
import secrets
import subprocess
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fleet_rlm.errors import SandboxError
from fleet_rlm.providers.offline import launch
from fleet_rlm.testing.emulator import object_store
from fleet_rlm.testing.emulator.disk import Disk
from fleet_rlm.testing.emulator.images import Image, Images
from fleet_rlm.testing.emulator.log import Log
from fleet_rlm.testing.emulator.process import Process
from fleet_rlm.testing.emulator.refusal import Refusal

_HOOK_FOLDER = "/.emulator"


@dataclass(eq=False)
class Volume:
    """A folder of the host that outlives the sandboxes which mount it."""

    name: str
    object_store: bool
    """Whether Python in a sandbox is refused what an object store cannot do."""
    id: str = field(default_factory=lambda: f"vol_{secrets.token_hex(8)}")
    number: int = field(default_factory=itertools.count().__next__)
    created_at: float = field(default_factory=time.time)
    disk: Disk = field(default_factory=Disk, repr=False)


@dataclass(eq=False)
class Sandbox:
    """A sandbox, as `Emulator.sandboxes` shows it."""

    source: Image
    body: dict[str, Any]
    """The request that created it."""
    labels: dict[str, str]
    env: dict[str, str]
    memory_mib: int | None
    created_at: float
    mounts: Mapping[str, Volume]
    """By their paths in the sandbox. Processes see them; the file routes do not."""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    status: str = "running"
    lease_seconds: int = 0
    expires_at: float = 0
    tokens: dict[str, float] = field(default_factory=dict, repr=False)
    """Those that open its v2 toolbox, and when each expires."""
    idempotency_key: str | None = None
    is_v0: bool = False
    failure: dict[str, str] = field(default_factory=dict)
    """How the 0.x API reports that it did not start."""
    disk: Disk = field(default_factory=Disk, repr=False)
    processes: dict[str, Process] = field(default_factory=dict, repr=False)
    sessions: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """Those of the 0.x API, each with its commands by their ids."""
    starting: asyncio.Lock = field(default_factory=asyncio.Lock, repr=False)
    """Held while a process starts, so that deletion cannot miss it."""
    deleted: asyncio.Event = field(default_factory=asyncio.Event, repr=False)

    @property
    def image(self) -> str:
        """The name of its image, or else the id."""
        return self.source.name or self.source.id

    def environment(self, more: Mapping[str, str]) -> dict[str, str]:
        """Nothing can be mounted at an absolute path, so our own settings are told where their paths really are."""
        # Told its memory and processors by these names, duckdb does not open /proc, which is closed here.
        size = {"SLURM_MEM_PER_NODE": str(self.memory_mib or launch.DEFAULT_MEMORY_MIB), "SLURM_CPUS_ON_NODE": "1"}
        env = {**size, **self.env, **more}
        for key, path in env.items():
            if key.startswith("FLEET_RLM_") and path.startswith("/"):
                env[key] = str(self.mounts[path].disk.folder if path in self.mounts else self.disk.host_path(path))
        if stores := [str(volume.disk.folder) for volume in self.mounts.values() if volume.object_store]:
            env[object_store.MOUNTS_VARIABLE] = os.pathsep.join(stores)
            paths = str(self.disk.host_path(_HOOK_FOLDER)), env.get("PYTHONPATH")
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return env

    def require_running(self) -> None:
        """Refuse a request for a sandbox that is gone or going."""
        if self.status == "deleted":
            raise Refusal("NOT_FOUND", f"sandbox {self.id} not found")
        if self.status != "running":
            raise Refusal("SANDBOX_NOT_RUNNING", f"sandbox {self.id} is {self.status}")


class Cloud:
    """The state behind both APIs. It is used only on the emulator's loop."""

    def __init__(self, images: Images, *, max_sandboxes: int | None, log_bytes: int, allow_unconfined: bool) -> None:
        self.api_key = f"dtn_{secrets.token_hex(24)}"
        self.images = images
        self.volumes: list[Volume] = []
        self.sandboxes: dict[str, Sandbox] = {}
        """Every one ever made, oldest first."""
        self.running: dict[Sandbox, asyncio.TimerHandle] = {}
        """Each with the timer that ends its lease."""
        self.frame_bytes: int | None = None
        self._max_sandboxes = max_sandboxes
        self._log_bytes = log_bytes
        self._allow_unconfined = allow_unconfined
        self._skipped = 0.0
        self._deletions: set[asyncio.Task[None]] = set()
        self._closed = False

    def now(self) -> float:
        """The time, with all that `advance_clock` has added."""
        return time.time() + self._skipped

    async def advance_clock(self, seconds: float) -> None:
        """Skip ahead, and wait until the sandboxes whose lease that ends are gone."""
        self._skipped += seconds
        for sandbox in list(self.running):
            self._watch_lease(sandbox)
        await asyncio.gather(*self._deletions)

    def create(
        self,
        image: str | None,
        body: dict[str, Any],
        *,
        memory_mib: int | None,
        lease_seconds: int,
        mounts: Mapping[str, Volume],
    ) -> Sandbox:
        """A running sandbox, if its image is ready and the quota has room. Both APIs have `labels` and `env`."""
        source = self.images.bootable(image)
        if self._closed:
            raise Refusal("SERVICE_UNAVAILABLE", "the emulator is stopping")
        count, most = len(self.running), self._max_sandboxes
        if most is not None and count >= most:
            message = f"the limit of {most} sandboxes is reached"
            raise Refusal("LIMIT_EXCEEDED", message, limit="max_sandboxes", current=count, max=most)
        sandbox = Sandbox(source, body, body.get("labels", {}), body.get("env", {}), memory_mib, self.now(), mounts)
        if mounts:
            with sandbox.disk.write(f"{_HOOK_FOLDER}/sitecustomize.py", atomic=False) as hook:
                hook.write(Path(object_store.__file__).read_bytes())
        self.sandboxes[sandbox.id] = sandbox
        self.renew(sandbox, lease_seconds)
        return sandbox

    def get(self, sandbox_id: str) -> Sandbox:
        """A sandbox by its id, also a deleted one."""
        if sandbox_id not in self.sandboxes:
            raise Refusal("NOT_FOUND", f"sandbox {sandbox_id} not found")
        return self.sandboxes[sandbox_id]

    def renew(self, sandbox: Sandbox, seconds: int) -> None:
        """Let the lease end this many seconds from now."""
        sandbox.lease_seconds, sandbox.expires_at = seconds, self.now() + seconds
        self._watch_lease(sandbox)

    def delete(self, sandbox: Sandbox) -> None:
        """Begin to delete a sandbox; `sandbox.deleted` tells when it is done."""
        if timer := self.running.pop(sandbox, None):
            timer.cancel()
            sandbox.status = "deleting"
            deletion = asyncio.create_task(self._destroy(sandbox))
            self._deletions.add(deletion)
            deletion.add_done_callback(self._deletions.discard)

    def create_volume(self, name: str, *, object_store: bool) -> Volume:
        """An empty volume, if the name is free."""
        if any(volume.name == name for volume in self.volumes):
            raise Refusal("CONFLICT", f"a volume named {name} already exists")
        self.volumes.append(volume := Volume(name, object_store))
        return volume

    def get_volume(self, name_or_id: str) -> Volume:
        """The volume, or a refusal."""
        for volume in self.volumes:
            if name_or_id in (volume.name, volume.id):
                return volume
        raise Refusal("VOLUME_NOT_FOUND", f"volume {name_or_id} not found")

    def delete_volume(self, name_or_id: str) -> None:
        """Delete a volume and its files, unless a running sandbox has it."""
        volume = self.get_volume(name_or_id)
        if any(volume in sandbox.mounts.values() for sandbox in self.running):
            raise Refusal("CONFLICT", f"volume {volume.name} is in use by a sandbox")
        self.volumes.remove(volume)
        volume.disk.erase()

    async def close(self) -> None:
        """Delete all sandboxes and volumes, and make no more."""
        self._closed = True
        for sandbox in list(self.running):
            self.delete(sandbox)
        await asyncio.gather(*self._deletions)
        while self.volumes:
            self.volumes.pop().disk.erase()

    async def start_process(
        self,
        sandbox: Sandbox,
        argv: list[str],
        *,
        name: str | None,
        env: Mapping[str, str],
        cwd: str | None,
        open_stdin: bool,
        timeout: float | None,
    ) -> Process:
        """Run a command, confined to the sandbox's folder and volumes."""
        async with sandbox.starting:
            sandbox.require_running()
            if name and any(other.name == name and other.returncode is None for other in sandbox.processes.values()):
                raise Refusal("NAME_CONFLICT", f"a running process is already named {name}")
            try:
                jailed = await asyncio.to_thread(
                    launch.spawn,
                    sandbox.source.command(argv),
                    folder=sandbox.disk.folder,
                    writable=[volume.disk.folder for volume in sandbox.mounts.values()],
                    env=sandbox.environment(env),
                    cwd=sandbox.disk.host_path(cwd) if cwd else None,
                    site_packages=None if sandbox.source.has_packages else [],
                    memory_mib=sandbox.memory_mib,
                    allow_unconfined=self._allow_unconfined,
                    stdin=subprocess.PIPE if open_stdin else subprocess.DEVNULL,
                )
            except (SandboxError, OSError, ValueError) as error:
                raise Refusal("PROCESS_START_FAILED", f"failed to start {argv[0]}: {error}") from error
            process = Process(jailed, name, Log(self._log_bytes), lambda: self.frame_bytes)
            await process.watch(timeout)
            sandbox.processes[process.id] = process
        return process

    def _watch_lease(self, sandbox: Sandbox) -> None:
        if sandbox in self.running:
            self.running[sandbox].cancel()
        left = sandbox.expires_at - self.now()
        self.running[sandbox] = asyncio.get_running_loop().call_later(left, self.delete, sandbox)
        if left <= 0:
            self.delete(sandbox)

    async def _destroy(self, sandbox: Sandbox) -> None:
        async with sandbox.starting:
            await asyncio.gather(*(process.kill() for process in sandbox.processes.values()))
        sandbox.processes.clear()
        sandbox.sessions.clear()
        sandbox.disk.erase()
        sandbox.status = "deleted"
        sandbox.deleted.set()
