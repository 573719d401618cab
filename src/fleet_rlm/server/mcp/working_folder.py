"""The working folder of `run_python`: all that its calls have named, laid out as under the roots. It all blocks."""

import os
from dataclasses import replace
from pathlib import Path

from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.mcp.paths import under_root
from fleet_rlm.workspace.changes import Change, Changes, Tree


def send(session: DaytonaSandboxSession, config: MCPRuntimeConfig, paths: list[Path]) -> None:
    """Make these the `CONTEXT_PATHS`. Earlier ones stay in the folder, and all are brought up to date."""
    if not config.roots:
        return
    context, top = session._context, config.roots[0].name or "root"
    given = [(path, f"{top}/{_name(config, path)}".removesuffix("/")) for path in paths]
    # One that has since become a link could lead out of the roots.
    earlier = [(path, name) for path, name in context.parts or () if os.path.exists(path) and path.resolve() == path]
    context.tree, context.parts = (config.roots[0], top), list(dict.fromkeys([*earlier, *given]))
    context.sync([context.tree])
    context.names = [name for _, name in given]


def changes(session: DaytonaSandboxSession) -> Changes:
    """The edits in it, each as one of the host's own file, whichever root has that."""
    hosts = {Path(name): path for path, name in session._context.parts or ()}

    def on_host(change: Change) -> Change:
        name = Path(change.tree.name, change.path)
        part = next((part for part in (name, *name.parents) if part in hosts), None)
        if not part:
            return change
        return replace(change, tree=Tree(name.as_posix(), hosts[part] / name.relative_to(part)), path="")

    return Changes(map(on_host, session.changes()))


def _name(config: MCPRuntimeConfig, path: Path) -> str:
    """A name that an earlier root has too goes under that of its own root."""
    place = under_root(config, path)
    assert place
    root, name = place
    is_taken = any(os.path.lexists(other / name) for other in config.roots[: config.roots.index(root)])
    return f"{root.name}/{name}" if is_taken else name
