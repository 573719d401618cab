"""The labels that mark a sandbox as ours and name its owner."""

import os
import socket
from collections.abc import Mapping

from fleet_rlm.errors import SandboxError
from fleet_rlm.hosts import has_ended

OURS = {"fleet-rlm": "1"}
_HOST = "fleet-rlm-host"
_PID = "fleet-rlm-pid"


def owner_labels() -> dict[str, str]:
    """Those of a sandbox that this process owns."""
    return {**OURS, _HOST: socket.gethostname(), _PID: str(os.getpid())}


def detached_labels() -> dict[str, str]:
    """With no process named as its owner, a sandbox is never taken for an orphan."""
    return {**owner_labels(), _PID: "detached"}


def is_ours(labels: Mapping[str, str] | None) -> bool:
    """Whether fleet-rlm made the sandbox."""
    return OURS.items() <= (labels or {}).items()


def require_ours(sandbox_id: str, labels: Mapping[str, str] | None) -> None:
    """Refuse to delete a sandbox that another program made."""
    if not is_ours(labels):
        raise SandboxError(f"Sandbox {sandbox_id} was not made by fleet-rlm, so it is left alone.")


def owner(labels: Mapping[str, str]) -> str:
    """The owner as `host:pid`."""
    return f"{labels.get(_HOST, '?')}:{labels.get(_PID, '?')}"


def is_orphan(labels: Mapping[str, str]) -> bool:
    """Whether the owner is known to be dead, which can be told only on the owner's machine."""
    try:
        return labels[_HOST] == socket.gethostname() and has_ended(int(labels[_PID]))
    except (KeyError, ValueError, OverflowError):
        return False
