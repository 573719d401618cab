"""Applying a sandbox's changes to the user's files. They are not trusted: `docs/security.md` has the rules."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath

from fleet_rlm.errors import MergeConflict
from fleet_rlm.hosts import is_forbidden
from fleet_rlm.workspace.changes import Change, Changes, Version, printable
from fleet_rlm.workspace.kept_out import LONGEST_PATH, KeptOut, fold
from fleet_rlm.workspace.merging import Side, merge
from fleet_rlm.workspace.writing import files_in, is_folder, place, refuse_if_cut_off, write_all

_MOST_LINKS_IN_A_CHAIN = 40
_Faults = Iterator[tuple[Change, str]]


def apply(changes: Changes, prefer: Side | None = None) -> Changes:
    """Merge the changes into the host's files, and return what that changed there.

    Raises:
        MergeConflict: with each path that clashes or is refused. No file has changed then.
    """
    plans: dict[Path, _Plan] = {}
    faults = []
    for change in changes:
        if why := _why_no_place(change):
            faults.append((change, why))
        else:
            root, _ = place(change)
            if root not in plans:
                refuse_if_cut_off(root)
                plans[root] = _Plan(root)
            faults += plans[root].add(change, prefer)
    for plan in plans.values():
        faults += plan.check()
    if faults:
        names = {(change.tree, change.path): name for change, name in zip(changes, changes.paths, strict=True)}
        raise MergeConflict({printable(names[change.tree, change.path]): why for change, why in faults})
    merged = Changes(change for plan in plans.values() for change in plan.writes.values())
    write_all(merged)
    return merged


def _why_no_place(change: Change) -> str | None:
    host = change.tree.host
    if not host:
        return "it did not come from a folder on this machine, so save the patch instead"
    if host.is_dir() != bool(change.path) or Path(os.path.realpath(host)) != host:
        return f"{host} is no longer there"
    if is_forbidden(change.path):
        return "this system cannot have such a name"
    if not change.path and change.after and change.after.mode == "link":
        return "a file that was sent alone cannot become a link"
    return None


class _Plan:
    """What is to be written in one folder. Each change in `writes` starts from what is there now."""

    def __init__(self, root: Path) -> None:
        self.writes: dict[str, Change] = {}
        self._root, self._kept_out = root, KeptOut(root)
        self._names_in = cache(lambda folder: set(os.listdir(folder)) if is_folder(folder) else set())

    def add(self, change: Change, prefer: Side | None) -> _Faults:
        _, path = place(change)
        try:
            current = self._read(path)
            if current == change.after:
                return
            if change.path and self._kept_out.covers(path):
                yield change, "it is kept out of the sandbox, as .git, .env*, .venv and ignored files are"
            elif path in self.writes:
                yield change, "it was sent twice, and both copies changed"
            elif (merged := merge(change, current, prefer)) != current:
                self.writes[path] = replace(change, before=current, after=merged)
        except MergeConflict as conflict:
            yield from ((change, why) for why in conflict.conflicts.values())
        except OSError as error:
            yield change, f"it could not be read: {error.strerror}"

    def check(self) -> _Faults:
        for path, change in self.writes.items():
            if change.after and (why := self._what_is_in_the_way(path)):
                yield change, why
        yield from self._check_links()
        yield from self._check_ignore_files()

    def _read(self, path: str) -> Version | None:
        """Through no link, and only in this spelling, or a rename from `a` to `A` would look done already."""
        found = self._root
        for name in path.split("/"):
            if name not in self._names_in(found):
                return None
            found /= name
        return Version.read(found)

    def _what_is_in_the_way(self, path: str) -> str | None:
        for parent in map(str, reversed(PurePosixPath(path).parents[:-1])):
            if version := self.writes[parent].after if parent in self.writes else self._read(parent):
                return f"{printable(parent)} is a {'link' if version.mode == 'link' else 'file'}, not a folder"
        if is_folder(self._root / path) and Path(os.path.realpath(self._root / path)) == self._root / path:
            for file in files_in(self._root / path):
                if (name := file.relative_to(self._root).as_posix()) not in self.writes:
                    return f"it is a folder that still holds {printable(name)}"
        return None

    def _check_links(self) -> _Faults:
        """Those that are made, and the user's own, which may lead through one that is made or removed."""
        changed = {path: change for path, change in self.writes.items() if _involves_link(change)}
        for path, change in changed.items():
            if change.after and change.after.mode == "link" and (why := self._why_bad_link(path, self.writes)):
                yield change, f"it is a link that {why}"
        for file in self._kept_out.files() if changed else ():
            path = file.relative_to(self._root).as_posix()
            if path in self.writes or not file.is_symlink() or self._why_bad_link(path, {}):
                continue
            if why := self._why_bad_link(path, self.writes):
                yield next(iter(changed.values())), f"with the changed links, {printable(path)} {why}"

    def _why_bad_link(self, link: str, writes: dict[str, Change]) -> str | None:
        """It is followed twice: as a system that tells all spellings apart would, and as one that does not."""
        return self._follow(link, writes, str) or self._follow(link, writes, fold)

    def _follow(self, link: str, writes: dict[str, Change], spell: Callable[[str], str]) -> str | None:
        planned = {spell(path): change.after for path, change in writes.items() if not change.after}
        planned |= {spell(path): change.after for path, change in writes.items() if change.after}
        *reached, first = link.split("/")
        ahead, followed = [first], 0
        while ahead:
            name = ahead.pop(0)
            if name == "..":
                if not reached:
                    return "leaves the folder"
                reached.pop()
            elif name not in ("", "."):
                path = "/".join([*reached, name])
                if self._kept_out.covers(path, is_folder=bool(ahead) or not os.path.isfile(self._root / path)):
                    return "leads to a path that is kept out of the sandbox"
                version = planned[spell(path)] if spell(path) in planned else self._read_link(path, planned, spell)
                if (target := _link(version)) is None:
                    reached.append(name)
                    continue
                followed += 1
                if not 0 < len(target) <= LONGEST_PATH or "\0" in target or followed > _MOST_LINKS_IN_A_CHAIN:
                    return "leads nowhere"
                if PureWindowsPath(target).anchor or "\\" in target:
                    return "leaves the folder"
                ahead[:0] = target.split("/")
        return None

    def _read_link(self, path: str, planned: dict[str, Version | None], spell: Callable[[str], str]) -> Version | None:
        is_replaced = any(spell(str(parent)) in planned for parent in PurePosixPath(path).parents[:-1])
        return Version.read(self._root / path) if not is_replaced and os.path.islink(self._root / path) else None

    def _check_ignore_files(self) -> _Faults:
        """Were an ignored file uncovered, the next sandbox could read it, and the next patch change it."""
        changed = {
            (self._root / path).parent: change
            for path, change in self.writes.items()
            if change.path and fold(path).split("/")[-1] == ".gitignore"
        }
        contents = {folder: change.after.content if change.after else b"" for folder, change in changed.items()}
        for folder, change in changed.items():
            if _link(change.after):
                yield change, "ignore rules cannot be a link"
            elif file := next(filter(self._kept_out.hides, KeptOut(self._root, contents).files(folder)), None):
                name = printable(file.relative_to(self._root).as_posix())
                yield change, f"your {name} would no longer be ignored, so make that edit yourself"


def _link(version: Version | None) -> str | None:
    """Its target, if it is a link."""
    return os.fsdecode(version.content) if version and version.mode == "link" else None


def _involves_link(change: Change) -> bool:
    return any(version and version.mode == "link" for version in (change.before, change.after))
