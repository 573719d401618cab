"""Keeping track of how a sandbox's files differ from the user's, whoever changed them.

The sandbox says which files were written, and what they hold now. What they held before is the host's to know.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fleet_rlm.driver.edits import NOT_WORK
from fleet_rlm.driver.values import TransferError
from fleet_rlm.errors import MergeConflict, SandboxError, SandboxLost, WorkspaceError
from fleet_rlm.sandbox.driver import Driver
from fleet_rlm.workspace.changes import Change, Changes, Tree, Version, printable, reverse
from fleet_rlm.workspace.kept_out import kept_out
from fleet_rlm.workspace.merging import merge
from fleet_rlm.workspace.repos import without_credentials

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 16 * 2**20
MAX_BYTES = 64 * 2**20
MAX_FILES = 5000
_LISTING_BYTES = 32 * 2**20
_DIFF_CHARACTERS = 2000
_SECONDS = 120

_File = tuple[str, str]
"""A root in the sandbox, and a path in it."""


@dataclass(frozen=True)
class Source:
    """A tree that was sent to the sandbox."""

    origin: str
    """What it is known by from one sandbox to the next."""
    tree: Tree
    original: Callable[[str], Version | None]
    """A file as it was sent. It raises `LookupError` if that is no longer known, and `OSError` if it is too large."""
    rules: Path
    """Where on the host its ignore rules are."""
    is_ours: Callable[[str], bool] = lambda path: False
    """Whether a file is a text copy."""


def repo_origin(url: str, ref: str | None) -> str:
    """That of a checkout. Other sources go by their real paths."""
    return f"{without_credentials(url)}@{ref or 'HEAD'}"


def checkout_source(folder: Path, url: str, ref: str | None) -> Source:
    """Changes are applied to the repo's own folder, if that is on this machine."""
    folder, local = folder.resolve(), Path(os.path.realpath(os.path.expanduser(url)))
    host = local if os.path.isdir(local) else None

    def original(path: str) -> Version | None:
        file = folder / path  # The sandbox names it, so it may lie behind one of the repo's links.
        return read_original(file) if os.path.realpath(file.parent) == str(file.parent) else None

    return Source(repo_origin(url, ref), Tree("", host), original, host or folder)


def read_original(path: Path) -> Version | None:
    """As `Version.read`, within the limit."""
    if path.is_file() and path.lstat().st_size > MAX_FILE_BYTES:
        raise OSError("too large")
    return Version.read(path)


class Edits:
    """Those of one sandbox. A source is known by its root there, such as `workspace` or `context/logs`."""

    def __init__(self, driver: Driver) -> None:
        self.changes = Changes()
        """As of the last `look`."""
        self.warn: Callable[[str, str], object] = lambda message, code: logger.warning("%s", message)
        self.lock = threading.RLock()
        self.sources: dict[str, Source] = {}
        self.aside: dict[str, Changes] = {}
        """By origin, the changes to what is not in the sandbox now."""
        self._driver = driver
        self._news = Changes()
        self._seen: dict[_File, str | Version | None] = {}
        """Each file's stamp at the last look, or what we have written to it since."""
        self._conflicts: dict[_File, Version | None] = {}
        """Each file that lacks the user's save, with that save."""
        self._left_out: set[_File] = set()

    def by_origin(self) -> dict[str, Changes]:
        """Those that are set aside too. It takes no lock, so that state can be saved at any moment."""
        aside, changes = self.aside, self.changes
        trees = {change.tree for change in changes}
        own = {each.origin: _in(each.tree, changes) for each in self.sources.values() if each.tree in trees}
        return aside | own | self.aside

    def sent(self, sources: Mapping[str, Source], paths: Mapping[str, list[str]]) -> None:
        """These paths of each root, and all of any new root, have just been sent. The edits go back in."""
        with self.lock:
            new = {root: source for root, source in sources.items() if root not in self.sources}
            if not (new or paths):
                return
            try:
                self._job("note_sent", roots={**paths, **dict.fromkeys(new)})
            except SandboxLost:
                raise
            except (SandboxError, OSError) as error:  # Such as one that an earlier release started.
                self.warn(f"Changes to the files in this sandbox cannot be followed. {error}", "edits_left_out")
                return
            self.sources = self.sources | new
            replaced = {(root, path) for root in paths for path in paths[root]}
            self._seen = {file: stamp for file, stamp in self._seen.items() if file not in replaced}
            back = [replace(each, tree=one.tree) for one in new.values() for each in self.aside.get(one.origin, ())]
            self.restore([*back, *(change for file, change in self._by_file(self.changes).items() if file in replaced)])
            origins = {source.origin for source in new.values()}
            self.aside = {origin: changes for origin, changes in self.aside.items() if origin not in origins}

    def set_aside(self, roots: Iterable[str]) -> None:
        """These are leaving the sandbox. Their changes come back when they are sent again."""
        with self.lock:
            for root in set(roots) & self.sources.keys():
                source = self.sources[root]
                self.aside = self.aside | {source.origin: self.by_origin().get(source.origin, Changes())}
                self.sources = {other: each for other, each in self.sources.items() if other != root}
                self.changes = Changes(change for change in self.changes if change.tree != source.tree)
                self._seen = {file: stamp for file, stamp in self._seen.items() if file[0] != root}
            self.aside = {origin: changes for origin, changes in self.aside.items() if changes}

    def save(self) -> None:
        """`look`, before files are replaced. A sandbox that cannot say what changed does not prevent that."""
        try:
            self.look()
        except (WorkspaceError, OSError) as error:
            self.warn(f"The latest changes in the sandbox could not be saved. {error}", "edits_left_out")

    def look(self) -> Changes:
        """Fetch what has changed since the last look. Returns all the changes."""
        with self.lock:
            if not self.sources:
                return self.changes
            touched = self._touched()
            stamps = {file: "" for file in self._seen if file[0] in self.sources} | touched
            fresh = {file: stamp for file, stamp in stamps.items() if self._seen.get(file) != stamp}
            step, left_out = self._fetch(self._work_among(fresh), touched)
            self._seen |= {file: stamp for file, stamp in fresh.items() if file not in left_out}
            earlier = self._by_file(self.changes)
            self.changes, self._news = Changes([*self.changes, *step]), Changes([*self._news, *step])
            self._warn_of(left_out)
            # The edit may have settled a conflict.
            edited = self._by_file(step).items()
            self.restore(
                replace(earlier[file], after=change.after)
                for file, change in edited
                if file in self._conflicts and file in earlier
            )
            return self.changes

    def news(self) -> Changes:
        """What has changed since this was last called."""
        with self.lock:
            self.look()
            news, self._news = self._news, Changes()
            return news

    def restore(self, changes: Iterable[Change]) -> None:
        """Make these the edits of their files, merged with what the user has now. In a conflict the edit stays."""
        with self.lock:
            merged = {file: self._merged(file, change) for file, change in self._by_file(changes).items()}
            failed = self._write({file: change.after for file, change in merged.items()})
            self.changes = Changes((self._by_file(self.changes) | merged).values())
            for file in failed:
                name = printable(merged[file].name)
                self.warn(f"The edit of {name} is kept, but could not be put in the sandbox.", "edit_conflict")

    def revert(self, changes: Changes) -> None:
        """Make these files as the user has them."""
        self.restore(replace(change, before=change.after) for change in changes)

    def undo(self, step: Changes) -> None:
        """Take back an earlier step, and keep what came after it. `MergeConflict` changes nothing."""
        with self.lock:
            now, undone = self._by_file(self.look()), []
            for file, change in self._by_file(reverse(step)).items():
                if not (edit := now.get(file)):
                    original = self._original(file, change.before)
                    edit = replace(change, before=original, after=original)
                undone.append(replace(edit, after=merge(change, edit.after)))
            self.restore(undone)

    def _by_file(self, changes: Iterable[Change]) -> dict[_File, Change]:
        """A context path's name may change with its neighbours, so it goes by its place on the host."""
        roots = {(source.tree.host, not source.tree.name): root for root, source in self.sources.items()}
        found = ((roots.get((change.tree.host, not change.tree.name)), change) for change in changes)
        return {(root, change.path): change for root, change in found if root}

    def _original(self, file: _File, otherwise: Version | None) -> Version | None:
        try:
            return self.sources[file[0]].original(file[1])
        except (LookupError, OSError):
            return otherwise

    def _merged(self, file: _File, change: Change) -> Change:
        change = replace(change, tree=self.sources[file[0]].tree)
        current = self._original(file, change.before)
        try:
            after = merge(change, current)
        except MergeConflict:
            if self._conflicts.get(file, change.before) != current:
                save = replace(change, after=current).diff()[:_DIFF_CHARACTERS]
                self.warn(
                    f"The agent's edit of {printable(change.name)} conflicts with the user's own. The sandbox keeps "
                    f"the agent's, which cannot be applied until the two agree there. The user's is:\n{save}",
                    "edit_conflict",
                )
            self._conflicts[file] = current
            return change
        self._conflicts.pop(file, None)
        return replace(change, before=current, after=after)

    def _touched(self) -> dict[_File, str]:
        touched = {}
        for row in self._rows("touched", _LISTING_BYTES, roots=list(self.sources)):
            match row:
                case str(root), str(path), str(stamp) if root in self.sources:
                    Change(self.sources[root].tree, path, None, None)  # It refuses a path that leaves the tree.
                    touched[root, path] = stamp
                case _:
                    raise _malformed()
        return touched

    def _work_among(self, files: Iterable[_File]) -> list[_File]:
        """Without caches, text copies, and what was kept out on the way in."""
        by_root: dict[str, list[str]] = {}
        for root, path in files:
            by_root.setdefault(root, []).append(path)
        work = []
        for root, paths in by_root.items():
            source = self.sources[root]
            if source.rules.is_file():
                work += [(root, "")] * ("" in paths)
                continue
            paths = [path for path in paths if path and NOT_WORK.isdisjoint(path.split("/"))]
            private = kept_out(source.rules, paths) if paths else set()
            work += [(root, path) for path in paths if path not in private and not source.is_ours(path)]
        return work

    def _fetch(self, files: list[_File], touched: Mapping[_File, str]) -> tuple[Changes, dict[_File, str]]:
        """The step from what was known to what is there now, and why any file is not a part of it."""
        known, step, left_out = self._by_file(self.changes), [], {}
        room = MAX_BYTES - sum(_size(known[file]) for file in known.keys() - files)
        count = MAX_FILES - len(known)
        # Deletions come last, so that a limit never keeps half of a rename and loses the file.
        files = sorted(files, key=lambda file: (file not in known, not touched.get(file), file))
        wanted, is_full = files[:MAX_FILES], False
        rows = self._versions(wanted, max(room, 0)) + ["too many"] * len(files[MAX_FILES:])
        for file, after in zip(files, rows, strict=True):
            try:
                if isinstance(after, str):
                    raise OSError(printable(after[:100]))
                if file not in known and (count <= 0 or (is_full and not after)):
                    raise OSError("too many" if count <= 0 else "it may have been moved to a file that is left out")
                before = known[file].after if file in known else self._first_version(file)
                change = Change(self.sources[file[0]].tree, file[1], before, after)
                if before != after:
                    first = known[file].before if file in known else before
                    if (size := _size(replace(change, before=first))) > room:
                        raise OSError("too large")
                    room, count = room - size, count - (file not in known)
                    step.append(change)
            except OSError as error:
                left_out[file], is_full = error.strerror or str(error), is_full or bool(after)
        return Changes(step), left_out

    def _first_version(self, file: _File) -> Version | None:
        if not isinstance(written := self._seen.get(file, ""), str):  # The user's file may be newer by now.
            return written
        try:
            return self.sources[file[0]].original(file[1])
        except LookupError:  # As a new file, it conflicts with the user's and overwrites nothing.
            name = printable(file[1] or file[0])
            self.warn(f"The user and the agent changed {name} at the same time, and they conflict.", "edit_conflict")
            return None

    def _versions(self, files: list[_File], room: int) -> list[Version | str | None]:
        if not files:
            return []
        versions: list[Version | str | None] = []
        for row in self._rows("read", room + _LISTING_BYTES, files=files, file_bytes=MAX_FILE_BYTES, room=room):
            match row:
                case ("file" | "executable" | "link" as mode, bytes(content)):
                    versions.append(Version(mode, content))
                case str() | None:
                    versions.append(row)
                case _:
                    raise _malformed()
        if len(versions) != len(files):
            raise _malformed()
        return versions

    def _write(self, versions: Mapping[_File, Version | None]) -> list[_File]:
        """Returns those that failed."""
        if not versions:
            return []
        rows = [(*file, new.mode, new.content) if new else (*file, None, b"") for file, new in versions.items()]
        failed = self._job("write", files=rows)
        files = [file for index, file in enumerate(versions) if not isinstance(failed, list) or index in failed]
        self._seen |= {file: new for file, new in versions.items() if file not in files}
        return files

    def _warn_of(self, left_out: Mapping[_File, str]) -> None:
        if new := [file for file in left_out if file not in self._left_out]:
            names = ", ".join(f"{printable(path or root)} ({left_out[root, path]})" for root, path in new[:5])
            more = f" and {len(new) - 5:,} more" * (len(new) > 5)
            self.warn(f"These changes stay in the sandbox, and are in no patch: {names}{more}.", "edits_left_out")
        self._left_out = set(left_out)

    def _job(self, action: str, **arguments: Any) -> Any:
        return self._driver.job("edits", min(_SECONDS, self._driver.timeout), action=action, **arguments)

    def _rows(self, action: str, max_bytes: int, **arguments: Any) -> list[Any]:
        wire = self._job(action, **arguments)
        try:
            rows = self._driver.transfer.read(str(wire), max_bytes=max_bytes)
        except TransferError as error:
            raise WorkspaceError(f"The sandbox's changes cannot be read. {error}") from None
        if not isinstance(rows, list):
            raise _malformed()
        return rows


def _in(tree: Tree, changes: Changes) -> Changes:
    return Changes(change for change in changes if change.tree == tree)


def _size(change: Change) -> int:
    return sum(len(version.content) for version in (change.before, change.after) if version)


def _malformed() -> WorkspaceError:
    return WorkspaceError("The sandbox's reply about its changes is malformed.")
