"""One container, as the process that a `CommandSandbox` talks to.

Its first process exits when stdin closes, as it does when the host dies. The engine then removes the container.
"""

import contextlib
import io
import secrets
import tarfile
from datetime import datetime
from typing import IO, Any

from fleet_rlm.errors import ImageError, SandboxError
from fleet_rlm.providers.command.sandbox import ARGV, CommandSandbox
from fleet_rlm.providers.docker.attachment import Attachment
from fleet_rlm.providers.docker.engine import Engine, status_ignored
from fleet_rlm.sandbox.labels import owner_labels, require_ours
from fleet_rlm.sandbox.provider import SandboxRequest
from fleet_rlm.sandbox.spec import SandboxSpec

DEFAULT_MEMORY_MIB = 4096
_HOME = "/home/sandbox"
_VOLUME = "/volume"
_NOBODY = 65534
_MAX_PROCESSES = 1024
_RECENT_SECONDS = 2


class Container:
    """It is running by the time it is made. If that fails, nothing is left."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None = None

    def __init__(self, engine: Engine, image: str, request: SandboxRequest, volume: str | None) -> None:
        self.name = f"fleet-rlm-{secrets.token_hex(8)}"
        self.engine = engine
        self._is_removed = False
        client = engine.client("The container could not be started", timeout=request.timeout)
        with client as api, contextlib.ExitStack() as undo:
            undo.callback(self._remove)
            api.create_container_from_config(_config(image, request.spec, volume), self.name)
            api.put_archive(self.name, "/", _writable_folders(with_volume=bool(volume)))
            self.attachment = Attachment(api, self.name, on_close=self.kill)
            undo.callback(self.attachment.hang_up)
            try:
                api.start(self.name)
            except OSError as error:
                if "executable file" in str(error):
                    raise ImageError(
                        f"The image {image!r} needs Python 3.10 or newer as `python3` on its PATH."
                    ) from error
                raise
            undo.pop_all()
        self.stdin, self.stdout = io.BufferedWriter(self.attachment.input), io.BufferedReader(self.attachment)

    def kill(self) -> None:
        self._remove()
        self.attachment.hang_up()

    def wait(self) -> int:
        """The status went with the container. `DockerSandbox.why_gone` asks the engine instead."""
        return 0

    def _remove(self) -> None:
        if not self._is_removed:
            with contextlib.suppress(SandboxError):  # Out of reach, it still ends when its stdin closes.
                remove(self.engine, self.name)
            self._is_removed = True


class DockerSandbox(CommandSandbox):
    """A sandbox in a container."""

    def __init__(self, container: Container, request: SandboxRequest) -> None:
        self._container = container
        self._memory_mib = request.spec.memory_mib or DEFAULT_MEMORY_MIB
        self.remote = not container.engine.address.startswith(("unix:", "npipe:"))
        super().__init__(container, request, "docker", container.name)

    def why_gone(self, status: int) -> str:
        """The container has been removed, but the engine remembers its events."""
        try:
            with self._container.engine.client("The engine could not say why") as api:
                now = datetime.fromisoformat(api.info()["SystemTime"]).timestamp()  # Its clock may not be ours.
                events = api.events(f"{now - _RECENT_SECONDS:.6f}", f"{now:.6f}", {"container": self.id}, decode=True)
                actions = [event["Action"] for event in events]
        except SandboxError as error:
            return str(error).rstrip(".")
        if "oom" in actions:
            return f"it ran out of its {self._memory_mib} MiB of memory. Raise SandboxSpec.memory_mib"
        return f"its container ended. {self._container.attachment.stderr_tail()}".rstrip(". ")


def remove(engine: Engine, name: str) -> None:
    """Returns when the container, which must be ours, is gone."""
    with engine.client(f"The container {name} could not be removed") as api, status_ignored(404):
        require_ours(name, api.inspect_container(name)["Config"]["Labels"])
        with status_ignored(409):  # The engine is removing it already.
            api.remove_container(name, force=True, v=True)
            return
        api.wait(name, timeout=api.timeout, condition="removed")


def _config(image: str, spec: SandboxSpec, volume: str | None) -> dict[str, Any]:
    """Spelled as the engine takes it. `spec.env` goes over stdin, so `docker inspect` shows no secret."""
    memory_mib = spec.memory_mib or DEFAULT_MEMORY_MIB
    env = {"HOME": _HOME, "USER": "nobody", "TMPDIR": "/tmp"}
    if volume:
        env |= {"FLEET_RLM_VOLUME": _VOLUME, "FLEET_RLM_VOLUME_KIND": "folder"}
    return {
        "Image": image,
        "Entrypoint": ARGV,
        "Env": [f"{name}={value}" for name, value in env.items()],
        "Labels": {**spec.labels, **owner_labels()},
        "User": f"{_NOBODY}:{_NOBODY}",
        "WorkingDir": _HOME,
        "OpenStdin": True,
        "StdinOnce": True,
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "AutoRemove": True,
            "NetworkMode": "default" if spec.network else "none",
            "CapDrop": ["ALL"],
            "SecurityOpt": ["no-new-privileges"],
            "PidsLimit": _MAX_PROCESSES,
            "Memory": memory_mib * 2**20,
            "MemorySwap": memory_mib * 2**20,
            "NanoCpus": round((spec.cpu or 0) * 10**9),
            "LogConfig": {"Type": "none"},  # or the engine would keep all that passes, the user's data included
            "Mounts": [{"Type": "volume", "Source": volume, "Target": _VOLUME}] if volume else [],
        },
    }


def _writable_folders(*, with_volume: bool) -> bytes:
    """An archive of them. A user who is not root could make none, and an image may have none."""
    folders = {_HOME: 0o700, "/tmp": 0o1777} | ({_VOLUME: 0o755} if with_volume else {})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, mode in folders.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.type, entry.mode, entry.uid, entry.gid = tarfile.DIRTYPE, mode, _NOBODY, _NOBODY
            tar.addfile(entry)
    return archive.getvalue()
