"""Sandboxes on this machine. Each has a private folder in the system's temporary folder:

fleet-rlm-offline-<random>/
    labels.json   written by the host
    stop          a FIFO that the warden holds open while it lives
    root/         all that the sandbox can write
"""

import contextlib
import json
import os
import stat
import tempfile
import time
from pathlib import Path
from typing import IO

from fleet_rlm.driver.jail.removal import remove_tree
from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.integrations.providers.offline import jail
from fleet_rlm.integrations.providers.offline.sandbox import OfflineSandbox
from fleet_rlm.sandbox.labels import owner_labels
from fleet_rlm.sandbox.provider import Receiver, Sandbox, SandboxInfo
from fleet_rlm.sandbox.spec import SandboxSpec

_PREFIX = "fleet-rlm-offline-"
_LABELS = "labels.json"
_STOP_SECONDS = 30
_CANNOT_HONOUR = {
    "image": "it runs the host's Python and packages",
    "snapshot": "it runs the host's Python and packages",
    "cpu": "it cannot limit processor use",
    "disk_mib": "it can limit only the size of each file, with file_size_mib",
    "network": "it has no network",
}


class OfflineProvider:
    name = "offline"

    def __init__(self, *, allow_unconfined: bool) -> None:
        self._allow_unconfined = allow_unconfined

    def create(self, spec: SandboxSpec, receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        jail.require_supported_system()
        for field, reason in _CANNOT_HONOUR.items():
            if getattr(spec, field):
                raise ConfigurationError(
                    f"The offline provider cannot honour SandboxSpec.{field}: {reason}. Leave it out, or use Daytona."
                )
        try:
            with contextlib.ExitStack() as undo:
                record = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
                undo.callback(remove_tree, str(record))
                (record / _LABELS).write_text(json.dumps({**spec.labels, **owner_labels()}))
                sandbox = OfflineSandbox(
                    record,
                    spec,
                    receiver,
                    allow_unconfined=self._allow_unconfined,
                    timeout=timeout,
                    outage_seconds=outage_seconds,
                )
                undo.pop_all()
        except OSError as error:
            raise SandboxError(f"The offline sandbox could not be made: {error}") from error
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
        try:
            remove_tree(str(record))
        except OSError as error:
            raise SandboxError(f"The offline sandbox {sandbox_id} could not be removed: {error}") from error


def _records() -> list[Path]:
    """The current user's. Anyone can make a folder or a link of such a name."""
    jail.require_supported_system()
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
        return open(os.open(record / jail.STOP_FIFO, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)
    except OSError:
        return None
