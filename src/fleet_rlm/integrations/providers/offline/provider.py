"""Makes, lists and deletes sandboxes on this machine.

A sandbox is a folder in the temporary directory. It holds the labels, and `files`, which is all that code can touch.
"""

import contextlib
import json
import os
import re
import socket
import stat
import tempfile
import time
from pathlib import Path

from fleet_rlm.driver.jail.removal import remove_tree
from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.integrations.providers.offline import jail
from fleet_rlm.integrations.providers.offline.sandbox import OfflineSandbox
from fleet_rlm.sandbox.labels import OURS, owner_labels
from fleet_rlm.sandbox.provider import Receiver, Sandbox, SandboxInfo
from fleet_rlm.sandbox.spec import SandboxSpec

_PREFIX = "fleet-rlm-sandbox-"
_UNSUPPORTED = {
    "image": "it runs this machine's Python",
    "snapshot": "it runs this machine's Python",
    "cpu": "it shares this machine's processors",
    "disk_mib": "it shares this machine's disk, and can limit only each file (file_size_mib)",
    "network": "it never has a network",
}


class OfflineProvider:
    name = "offline"

    def __init__(self, *, allow_unconfined: bool) -> None:
        jail.require_supported_system()
        self._allow_unconfined = allow_unconfined

    def create(self, spec: SandboxSpec, receiver: Receiver, *, timeout: float, outage_seconds: float) -> Sandbox:
        for field, reason in _UNSUPPORTED.items():
            if getattr(spec, field):
                raise ConfigurationError(f"An offline sandbox cannot have SandboxSpec.{field}: {reason}.")
        try:
            with contextlib.ExitStack() as undo:
                record = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
                undo.callback(remove_tree, str(record))
                (record / "labels.json").write_text(json.dumps(spec.labels | owner_labels()))
                (folder := record / "files").mkdir()
                ours, theirs = socket.socketpair()
                undo.enter_context(ours).setblocking(True)
                with theirs:
                    jailed = jail.spawn(
                        None,
                        folder=folder,
                        env=spec.env | {"FLEET_RLM_ROOT": str(folder)},
                        memory_mib=spec.memory_mib,
                        file_size_mib=spec.file_size_mib,
                        allow_unconfined=self._allow_unconfined,
                        record=record,
                        timeout=timeout,
                        stdin=theirs.fileno(),
                        stdout=theirs.fileno(),
                    )
                undo.callback(jailed.kill)
                sandbox = OfflineSandbox(record.name.removeprefix(_PREFIX), folder, jailed, ours, receiver)
                undo.pop_all()
        except OSError as error:
            raise SandboxError(f"The offline sandbox could not be made: {error}") from error
        return sandbox

    def list_sandboxes(self) -> list[SandboxInfo]:
        names = sorted(path.name for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"))
        return [info for name in names if (info := _describe(name.removeprefix(_PREFIX)))]

    def delete_sandbox(self, sandbox_id: str) -> None:
        if not _describe(sandbox_id):
            return
        record = _record(sandbox_id)
        if _tell_warden(record, b"x"):
            deadline = time.monotonic() + 10
            while _tell_warden(record, b"") and time.monotonic() < deadline:
                time.sleep(0.01)
        remove_tree(str(record))


def _record(sandbox_id: str) -> Path:
    return Path(tempfile.gettempdir(), _PREFIX + sandbox_id)


def _describe(sandbox_id: str) -> SandboxInfo | None:
    """None unless it is a sandbox of ours that this user made: anyone can write to the temporary directory."""
    record = _record(sandbox_id)
    with contextlib.suppress(OSError, ValueError):
        status = record.lstat()
        if re.fullmatch(r"\w+", sandbox_id) and stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
            labels = json.loads((record / "labels.json").read_text())
            if OURS.items() <= labels.items():
                return SandboxInfo(sandbox_id, "started" if _tell_warden(record, b"") else "stopped", labels)
    return None


def _tell_warden(record: Path, data: bytes) -> bool:
    """Whether the warden is alive. Any byte makes it end the sandbox."""
    try:
        with open(os.open(record / jail.STOP_FIFO, os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo:
            fifo.write(data)
    except OSError:
        return False
    return True
