"""Sandboxes on this machine. Each has a private folder in the system's temporary folder:

fleet-rlm-offline-<random>/
    labels.json   written by the host
    stop          a FIFO that the warden holds open while it lives
    root/         all that the sandbox can write, but for its volume

What lasts is in the user's data folder: `volumes/<name>` and `snapshots/<name>`.
"""

import contextlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Self

from fleet_rlm.config.providers import OfflineSettings
from fleet_rlm.errors import ConfigurationError, ImageError, SandboxError
from fleet_rlm.providers.offline import launch
from fleet_rlm.providers.offline.environments import Environment, environment_at
from fleet_rlm.providers.offline.jail.plan import STOP_FIFO
from fleet_rlm.providers.offline.jail.removal import remove_tree
from fleet_rlm.providers.offline.sandbox import OfflineSandbox
from fleet_rlm.providers.offline.shelf import Shelf
from fleet_rlm.providers.offline.snapshots import Snapshots
from fleet_rlm.providers.sizing import whole_gib
from fleet_rlm.sandbox.labels import owner_labels
from fleet_rlm.sandbox.provider import Provider, Sandbox, SandboxInfo, SandboxRequest
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe
from fleet_rlm.sandbox.spec import SandboxSpec

_PREFIX = "fleet-rlm-offline-"
_LABELS = "labels.json"
_STOP_SECONDS = 30
_CANNOT_HONOUR = {
    "image": "it runs this machine's Python, with the host's packages or a snapshot's",
    "cpu": "it cannot limit processor use",
    "disk_mib": "it can limit only the size of each file, with file_size_mib",
    "network": "it has no network",
}


class OfflineProvider(Provider):
    """Confined processes on this machine. It has volumes and snapshots, and its sandboxes end with their host."""

    name = "offline"

    def __init__(self, *, home: Path, allow_unconfined: bool) -> None:
        launch.require_supported_system()
        self._home = home
        self._volumes = Shelf(home / "volumes")
        self._snapshots = Snapshots(home / "snapshots")
        self.allow_unconfined = allow_unconfined

    @classmethod
    def from_settings(cls, *, allow_unconfined: bool) -> Self:
        settings = OfflineSettings.load(allow_unconfined=allow_unconfined or None)
        return cls(home=settings.home, allow_unconfined=settings.allow_unconfined)

    @staticmethod
    def sizes_for(spec: SandboxSpec, memory_mib: int, input_mib: float) -> dict[str, int]:
        file_size = max(whole_gib(input_mib), launch.DEFAULT_FILE_SIZE_MIB)
        return {"memory_mib": max(memory_mib, launch.DEFAULT_MEMORY_MIB), "file_size_mib": file_size}

    def create(self, request: SandboxRequest) -> Sandbox:
        spec = request.spec
        for field, reason in _CANNOT_HONOUR.items():
            if getattr(spec, field):
                raise ConfigurationError(
                    f"The offline provider cannot honour SandboxSpec.{field}: {reason}. Leave it out, or use Daytona."
                )
        with _failing_as("The offline sandbox could not be made"), contextlib.ExitStack() as undo:
            record = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
            undo.callback(remove_tree, str(record))
            (record / _LABELS).write_text(json.dumps({**spec.labels, **owner_labels()}))
            python = self._environment(spec.python) if spec.python else self._snapshots.python_for(spec.snapshot)
            volume = self._open_volume(request.volume_name) if request.volume_name else None
            sandbox = OfflineSandbox(record, request, python, volume, self._home, self.allow_unconfined)
            undo.pop_all()
        return sandbox

    def list_sandboxes(self) -> list[SandboxInfo]:
        sandboxes = []
        for record in _records():
            with contextlib.suppress(OSError, ValueError):  # it is being made or removed
                labels = json.loads((record / _LABELS).read_bytes())
                with _reach_warden(record) or contextlib.nullcontext() as fifo:
                    sandboxes.append(SandboxInfo(record.name, "started" if fifo else "stopped", labels))
        return sandboxes

    def delete_sandbox(self, sandbox_id: str) -> None:
        record = next((record for record in _records() if record.name == sandbox_id), None)
        if record is None:
            return
        if (fifo := _reach_warden(record)) is not None:
            with fifo, contextlib.suppress(BrokenPipeError):
                deadline = time.monotonic() + _STOP_SECONDS
                while time.monotonic() < deadline:  # until a write fails, as it does once the warden has exited
                    fifo.write(b".")
                    time.sleep(0.01)
                raise SandboxError(f"The offline sandbox {sandbox_id} did not stop within {_STOP_SECONDS} s")
        with _failing_as(f"The offline sandbox {sandbox_id} could not be removed"):
            remove_tree(str(record))

    def list_volumes(self) -> list[str]:
        with _failing_as("The volumes could not be listed"):
            return self._volumes.names()

    def delete_volume(self, name: str) -> None:
        if name not in self._volumes:
            raise SandboxError(f"There is no volume {name!r}.")
        with _failing_as(f"The volume {name!r} could not be removed"):
            remove_tree(str(self._volumes.folder / name))

    def list_snapshots(self) -> list[SnapshotInfo]:
        with _failing_as("The snapshots could not be listed", ImageError):
            return [found for name in self._snapshots.names() if (found := self._snapshots.find(name))]

    def find_snapshot(self, name: str) -> SnapshotInfo | None:
        with _failing_as(f"The snapshot {name!r} could not be read", ImageError):
            return self._snapshots.find(name)

    def build_snapshot(self, recipe: SnapshotRecipe, on_log: Callable[[str], object], timeout: float) -> SnapshotInfo:
        with _failing_as(f"The snapshot {recipe.name!r} could not be built", ImageError):
            return self._snapshots.build(recipe, on_log, timeout)

    def recipe_adding(self, packages: tuple[str, ...], *, wheels_only: bool) -> SnapshotRecipe:
        """For a snapshot of what a sandbox has by default, and these packages."""
        return self._snapshots.recipe_adding(packages, wheels_only=wheels_only)

    def delete_snapshot(self, name: str) -> None:
        with _failing_as(f"The snapshot {name!r} could not be removed", ImageError):
            self._snapshots.delete(name)

    def _environment(self, path: str) -> Environment:
        environment, volumes = environment_at(path), os.path.realpath(self._volumes.folder)
        if any(Path(part).is_relative_to(volumes) for part in environment.readable):
            raise ConfigurationError(f"The Python environment {path} is in a volume, which sandboxes can change.")
        return environment

    def _open_volume(self, name: str) -> Path:
        volume = self._volumes.place_for(name)
        volume.mkdir(0o700, exist_ok=True)
        volume.chmod(0o700)  # an earlier sandbox may have changed it
        return volume.resolve()


@contextlib.contextmanager
def _failing_as(message: str, kind: type[SandboxError] = SandboxError) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"{message}: {error}") from error


def _records() -> list[Path]:
    """The current user's. Anyone can make a folder or a link of such a name."""
    records = []
    for path in sorted(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        with contextlib.suppress(FileNotFoundError):
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
                records.append(path)
    return records


def _reach_warden(record: Path) -> IO[bytes] | None:
    """The warden's FIFO, if it lives. Unlike a process id, this cannot come to mean another process."""
    try:
        return open(os.open(record / STOP_FIFO, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)
    except OSError:
        return None
