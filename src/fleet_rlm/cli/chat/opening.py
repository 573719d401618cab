"""What a chat starts with, and the words that tell the user so."""

import os
from contextlib import suppress
from pathlib import Path

from fleet_rlm.cli.chat.keyboard import Keyboard
from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.workspace.repos import without_credentials
from fleet_rlm.workspace.trees import guidance, is_repo, left_behind, tree_at


def offered_repo(keyboard: Keyboard) -> list[str]:
    """The repo that the terminal is in, if the user wants it."""
    if top := _repo_around(Path.cwd()):
        answer = keyboard.answer(f"Work on a copy of the repo {top}? [y/N] ")
        return [str(top)] if answer.lower() in ("y", "yes") else []
    return []


def only_folder(paths: list[str]) -> str | None:
    """The folder to start in. Of several, none has a better claim."""
    folders = {tree_at(path): path for path in paths if os.path.isdir(os.path.expanduser(path))}
    return next(iter(folders.values())) if len(folders) == 1 else None


def loaded(workspace: Workspace) -> str:
    """For the banner. It starts no sandbox."""
    lines = []
    if tree := workspace.tree:
        history = ", with its git history and your uncommitted changes" * is_repo(tree)
        lines.append(f"Working on a copy of {tree}{history}. Ignored files and .env* stay here, unless committed.")
        if not history and (top := _repo_around(tree)):
            lines.append(f"It has no git history. For that, give the repo's top: {top}")
        if guidance(tree):
            lines.append("The model is given its AGENTS.md.")
    elif url := workspace.repo_url:
        lines.append(f"Working on a checkout of {without_credentials(url)} at {workspace.repo_ref or 'HEAD'}.")
        lines += [] if workspace.repo_ref else filter(None, [left_behind(url)])
    if workspace.repo_url:
        with suppress(ConfigurationError, SandboxError):  # A provider that cannot be had says so when it is needed.
            lines += filter(None, [workspace.environment().note])
    if others := [*(path for path in workspace.context_paths if tree_at(path) != tree), *workspace.documents]:
        lines.append(f"Loaded: {', '.join(others)}")
    return "\n".join(lines) or "Nothing is loaded. /load PATH or @PATH adds a file or folder."


def _repo_around(folder: Path) -> Path | None:
    return next(filter(is_repo, [folder, *folder.parents]), None)
