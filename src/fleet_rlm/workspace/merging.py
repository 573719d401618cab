"""The three-way merge of one file."""

from pathlib import Path
from typing import Literal

from fleet_rlm.errors import MergeConflict
from fleet_rlm.workspace.changes import Change, Version, printable
from fleet_rlm.workspace.local_git import run_git, scratch_repo

Side = Literal["user", "agent"]
_FAVOUR = {None: [], "user": ["--ours"], "agent": ["--theirs"]}


def merge(change: Change, current: Version | None, prefer: Side | None = None) -> Version | None:
    """What a file that is now `current` becomes with the change, or `MergeConflict`. `None` stands for no file.

    With `prefer`, that side has the lines that clash, or the whole file if it cannot be merged by lines.
    """
    before, after = change.before, change.after
    if current in (before, after):
        return after
    if before == after:
        return current
    if not before:
        why = "both sides made it, and they differ"
    elif not after or not current:
        why = "one side deleted it, and the other changed it"
    elif "link" in (before.mode, after.mode, current.mode):
        why = "both sides changed it, and it is a link"
    elif (content := _merge_content(before.content, after.content, current.content, prefer)) is None:
        why = "both sides changed the same part of it"
    else:
        return Version(current.mode if after.mode == before.mode else after.mode, content)
    if prefer:
        return after if prefer == "agent" else current
    raise MergeConflict({printable(change.name): why})


def _merge_content(before: bytes, after: bytes, current: bytes, prefer: Side | None) -> bytes | None:
    if current in (before, after):
        return after
    if before == after:
        return current
    with scratch_repo() as repo:
        sides = {"current": current, "before": before, "after": after}
        for name, content in sides.items():
            (repo / name).write_bytes(content)
        # It exits with the number of conflicts, or with 255 for a binary file.
        merged = run_git(repo, "merge-file", "--stdout", *_FAVOUR[prefer], *sides, fine=range(256))
        if merged.returncode:
            return None
        # Among lines that repeat, git can miss that the change is there already, and make it a second time.
        by_way_of_after = _distance(repo, "before", "after") + _distance(repo, "after", "current")
        return current if by_way_of_after == _distance(repo, "before", "current") else merged.stdout


def _distance(folder: Path, old: str, new: str) -> int:
    """The fewest lines to add and delete."""
    counts = run_git(folder, "diff", "--no-index", "--minimal", "--numstat", old, new, fine=(1,)).stdout
    return sum(map(int, counts.split()[:2]))
