"""`Changes` as JSON values, which is how an agent's state holds them."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.stored import refuse_newer
from fleet_rlm.workspace.changes import Change, Changes, Tree, Version

FORMAT_VERSION = 1


def dump_changes(changes: Changes) -> dict[str, Any]:
    """With all that is needed to apply them."""
    files = [
        {
            "tree": change.tree.name,
            "host": change.tree.host and str(change.tree.host),
            "path": change.path,
            "before": _dump(change.before),
            "after": _dump(change.after),
        }
        for change in changes
    ]
    return {"version": FORMAT_VERSION, "files": files}


def load_changes(stored: Mapping[str, Any]) -> Changes:
    """The reverse of `dump_changes`."""
    refuse_newer(stored, FORMAT_VERSION, "The record of changes")
    try:
        return Changes(
            Change(
                Tree(file["tree"], Path(file["host"]) if file["host"] else None),
                file["path"],
                _load(file["before"]),
                _load(file["after"]),
            )
            for file in stored["files"]
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise WorkspaceError(f"The record of changes is damaged: {error!r:.200}") from None


def _dump(version: Version | None) -> dict[str, str] | None:
    return {"mode": version.mode, "base64": base64.b64encode(version.content).decode()} if version else None


def _load(stored: Mapping[str, Any] | None) -> Version | None:
    return None if stored is None else Version(stored["mode"], base64.b64decode(stored["base64"], validate=True))
