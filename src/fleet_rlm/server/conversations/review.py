"""A conversation's unapplied changes, for a person to read and apply. All of it blocks."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel

from fleet_rlm.errors import MergeConflict
from fleet_rlm.runtime.agent.chat_agent import DaytonaWorkbenchChatAgent
from fleet_rlm.runtime.workspace import Workspace
from fleet_rlm.server.access import Access
from fleet_rlm.server.errors import ApiError, ErrorBody
from fleet_rlm.workspace.changes import Change, Changes, Mode, Tree, Version, printable
from fleet_rlm.workspace.merging import Side, merge

_DIFF_LINES = 2000
_LINE_CHARACTERS = 1000
_CLASHES_SHOWN = 20


class FileVersion(BaseModel):
    """A file before or after its change."""

    mode: Mode
    size_bytes: int


class ChangedFile(BaseModel):
    """A new file has no `before`, and a deleted one no `after`."""

    path: str
    before: FileVersion | None
    after: FileVersion | None


class ChangeSet(BaseModel):
    """The changes to the repo, or to one upload. `id` stands for exactly these, and so for what was read."""

    id: str
    name: str
    files: list[ChangedFile]
    applies_to: str | None
    """The file or folder on the server's machine that applying would change."""
    cannot_apply: str | None
    """Otherwise, why there is none."""


class Diff(BaseModel):
    """The start of a file's unified diff, without its header. A binary file has no lines."""

    lines: list[str]
    more_lines: int
    is_binary: bool


class Conflict(BaseModel):
    """`yours` is the user's own edit, if that is what clashes. `prefer` can settle only those that `is_clash`."""

    path: str
    why: str
    is_clash: bool
    yours: Diff | None


class NotApplied(ErrorBody):
    """No file has changed."""

    conflicts: list[Conflict]


def stored_changes(access: Access, state: Mapping[str, Any] | None) -> Changes:
    """Those in an agent's saved state. No sandbox starts, and a turn may be running in any process."""
    if not (state and state.get("changes")):
        return Changes()
    with DaytonaWorkbenchChatAgent(provider=access.config.provider) as agent:
        agent.import_state(state)
        return agent.changes()


def change_sets(access: Access, changes: Changes) -> list[ChangeSet]:
    """One for each tree, as a patch fits only one."""
    found = []
    for set_id, part in _by_id(changes).items():
        tree = part.files[0].tree
        why = _why_not_applied(access, tree)
        files = [
            ChangedFile(path=printable(change.name), before=_version(change.before), after=_version(change.after))
            for change in part
        ]
        name = printable(PurePosixPath(tree.name).name or (tree.host.name if tree.host else "repo"))
        place = None if why else printable(str(tree.host))
        found.append(ChangeSet(id=set_id, name=name, files=files, applies_to=place, cannot_apply=why))
    return found


def pick(changes: Changes, set_id: str) -> Changes:
    """The set of this id."""
    if part := _by_id(changes).get(set_id):
        return part
    raise ApiError(409, "changes_outdated", "These changes were applied or edited since they were listed. Look again.")


def diff(change: Change) -> Diff:
    """By git, which is quick for a file of any length."""
    old, new = (version and replace(version, mode="file") for version in (change.before, change.after))
    if any(version and b"\0" in version.content for version in (old, new)):
        return Diff(lines=[], more_lines=0, is_binary=True)
    patch = Changes([Change(Tree(""), "file", old, new)]).patch()
    start = patch.find(b"\n@@ ") + 1
    lines = patch[start:].split(b"\n")[:-1] if start else []
    shown = (line.removesuffix(b"\r").decode(errors="backslashreplace") for line in lines[:_DIFF_LINES])
    return Diff(
        lines=[line[:_LINE_CHARACTERS] + " [cut]" * (len(line) > _LINE_CHARACTERS) for line in shown],
        more_lines=max(0, len(lines) - _DIFF_LINES),
        is_binary=False,
    )


def apply_set(access: Access, workspace: Workspace, set_id: str, prefer: Side | None) -> Changes | NotApplied:
    """Merge the set into the user's files, if it is still what the sandbox has."""
    chosen = Changes()

    def choose(changes: Changes) -> Changes:
        nonlocal chosen
        chosen = pick(changes, set_id)
        if why := _why_not_applied(access, chosen.files[0].tree):
            raise ApiError(403, "cannot_apply", why)
        return chosen

    try:
        return workspace.apply_changes(prefer, choose)
    except MergeConflict as error:
        conflicts: list[Conflict] = []
        for change in chosen:
            if why := error.conflicts.get(path := printable(change.name)):
                own = _clashing_edit(change, why)
                yours = diff(own) if own and len(conflicts) < _CLASHES_SHOWN else None
                conflicts.append(Conflict(path=path, why=why, is_clash=bool(own), yours=yours))
        return NotApplied(code="merge_conflict", message=error.message, conflicts=conflicts)


def _why_not_applied(access: Access, tree: Tree) -> str | None:
    if access.config.is_shared:
        return "A shared server changes no files."
    if not tree.host:
        return "This repo is not on this machine."
    if tree.host.is_relative_to(os.path.realpath(access.folder)):
        return "This is a copy that you uploaded."
    try:
        access.path(str(tree.host))
    except ApiError as error:
        return error.message
    return None


def _clashing_edit(change: Change, why: str) -> Change | None:
    """The user's own, if it is the reason `why`. The other reasons are rules, which no preference overrides."""
    assert change.tree.host
    file = change.tree.host / change.path
    try:
        if os.path.realpath(file.parent) == str(file.parent):
            merge(change, current := Version.read(file))
    except MergeConflict as clash:
        return replace(change, after=current) if why in clash.conflicts.values() else None
    except OSError:
        pass
    return None


def _by_id(changes: Changes) -> dict[str, Changes]:
    parts = (Changes(files) for _, files in groupby(changes, lambda change: change.tree))
    return {_id(part): part for part in parts}


def _id(changes: Changes) -> str:
    digest = hashlib.sha256()
    for change in changes:
        sides = [side and (side.mode, hashlib.sha256(side.content).digest()) for side in (change.before, change.after)]
        digest.update(ascii([change.tree.name, str(change.tree.host), change.path, sides]).encode())
    return digest.hexdigest()[:32]


def _version(version: Version | None) -> FileVersion | None:
    return FileVersion(mode=version.mode, size_bytes=len(version.content)) if version else None
