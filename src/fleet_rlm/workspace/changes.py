"""What changed in a sandbox's trees, as plain data on the host, and its patch."""

import difflib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from fleet_rlm.errors import WorkspaceError
from fleet_rlm.hosts import is_executable, link_target
from fleet_rlm.workspace.local_git import run_git, scratch_repo

Mode = Literal["file", "executable", "link"]

_GIT_MODES = {"file": b"100644", "executable": b"100755", "link": b"120000"}
NAMES_FOR_MODEL = 40
_MOST_LINES_SHOWN = 20_000  # difflib's time can grow with their square.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Version:
    """A file at one moment. The content of a link is its target."""

    mode: Mode
    content: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if self.mode not in _GIT_MODES:
            raise WorkspaceError(f"{self.mode!r:.50} is not the mode of a file.")

    @classmethod
    def read(cls, path: Path) -> "Version | None":
        """What is at `path`, which is not followed; `None` unless that is a file or a link."""
        try:
            mode = path.lstat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISLNK(mode):
            return cls("link", os.fsencode(link_target(path)))
        return cls("executable" if is_executable(mode) else "file", path.read_bytes()) if stat.S_ISREG(mode) else None


@dataclass(frozen=True)
class Tree:
    """A folder or single file, by its name in the sandbox and its real path on the host, if it has one."""

    name: str
    host: Path | None = None


@dataclass(frozen=True)
class Change:
    """`path` has slashes and lies in the tree, or is empty if the tree is one file. `None` stands for no file."""

    tree: Tree
    path: str
    before: Version | None
    after: Version | None

    def __post_init__(self) -> None:
        if "\0" in self.path or (self.path and {"", ".", ".."} & set(self.path.split("/"))):
            raise WorkspaceError(f"{self.path!r:.200} is not a path inside {self.tree.name}.")

    @property
    def name(self) -> str:
        """The path in its tree, or the name of a single file."""
        return self.path or PurePosixPath(self.tree.name).name

    def diff(self, label: str | None = None) -> str:
        """A unified diff for people, safe to print. `Changes.patch` is the exact one."""
        label = printable(label or self.name)
        head = [
            f"--- {f'a/{label}' if self.before else '/dev/null'}",
            f"+++ {f'b/{label}' if self.after else '/dev/null'}",
        ]
        modes = [version.mode for version in (self.before, self.after) if version]
        if set(modes) != {"file"} and modes[:1] != modes[1:]:
            head.append(f"mode: {' -> '.join(modes)}")
        old, new = (version.content if version else b"" for version in (self.before, self.after))
        return "".join(_escape(line) + "\n" for line in [*head, *_hunks(old, new)])


@dataclass(init=False, repr=False, unsafe_hash=True)  # So that a result that has one is still plain data.
class Changes:
    """A set of changes that needs nothing else to be shown, stored or applied. It is false when empty."""

    files: tuple[Change, ...]

    def __init__(self, changes: Iterable[Change] = ()) -> None:
        """Changes to one file follow each other: its first `before` and its last `after` count."""
        files: dict[tuple[str, str], Change] = {}
        for change in changes:
            key = change.tree.name, change.path
            files[key] = replace(change, before=files.get(key, change).before)
        self.files = tuple(change for _, change in sorted(files.items()) if change.before != change.after)

    def __iter__(self) -> Iterator[Change]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"<Changes: {self.summary() or 'none'}>"

    @property
    def paths(self) -> list[str]:
        """Each file as the patch names it: in its tree, and under the tree's name if several trees changed."""
        if len({change.tree.name for change in self}) == 1:
            return [change.name for change in self]
        return [f"{change.tree.name}/{change.path}".strip("/") for change in self]

    def summary(self, most_names: int = 5) -> str:
        """One line, such as `2 files changed: a.py, b.py (new)`. It is empty if nothing changed."""
        names = [
            printable(path) + (" (new)" if not change.before else "" if change.after else " (deleted)")
            for path, change in zip(self.paths[:most_names], self, strict=False)
        ]
        more = f" and {len(self) - len(names):,} more" if len(self) > len(names) else ""
        return f"{len(self):,} file{'s' * (len(self) > 1)} changed: {', '.join(names)}{more}" if self else ""

    def diff(self) -> str:
        """The diff of each file, for people."""
        files = list(zip(self.paths, self, strict=True))
        gone = {change.before: path for path, change in files if not change.after}
        moved = {path: gone.pop(each.after) for path, each in files if not each.before and each.after in gone}
        old_names = set(moved.values())
        renames = {new: f"--- a/{printable(old)}\n+++ b/{printable(new)}\nrenamed\n" for new, old in moved.items()}
        return "".join(
            renames.get(path) or change.diff(path) for path, change in files if change.after or path not in old_names
        )

    def patch(self) -> bytes:
        """The exact patch, for `git apply`."""
        if not self:
            return b""
        history = [
            *_commit(b"before", zip(self.paths, (change.before for change in self), strict=True)),
            *_commit(b"after", zip(self.paths, (change.after for change in self), strict=True)),
        ]
        # `git apply` cannot put a folder where a link was, if that link is renamed.
        drops_link = any(change.before and change.before.mode == "link" and not change.after for change in self)
        renames = "--no-renames" if drops_link else "--find-renames"
        with scratch_repo() as repo:
            run_git(repo, "-c", "core.ignoreCase=false", "fast-import", "--quiet", stdin=b"".join(history))
            patch = run_git(repo, "diff-tree", "--patch", "--binary", renames, "before", "after").stdout
        # Where a folder's name ends in a space, git cannot read its own header unless it is quoted.
        return re.sub(rb"(?m)^diff --git (?=.* /)a/(.*) b/\1$", rb'diff --git "a/\1" "b/\1"', patch)


def reverse(changes: Changes) -> Changes:
    """The changes that take these back."""
    return Changes(replace(change, before=change.after, after=change.before) for change in changes)


def printable(name: str) -> str:
    """A name from a sandbox on one line, with nothing in it that a terminal would obey."""
    return _escape(name).replace("\n", "\\n")


def _escape(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _hunks(old: bytes, new: bytes) -> Iterator[str]:
    if old == new:
        return
    if b"\0" in old or b"\0" in new or max(old.count(b"\n"), new.count(b"\n")) > _MOST_LINES_SHOWN:
        yield f"Binary or long, so not shown: {len(old):,} -> {len(new):,} bytes"
        return
    sides = [re.findall(r".*\n|.+", content.decode(errors="surrogateescape")) for content in (old, new)]
    for line in list(difflib.unified_diff(sides[0], sides[1]))[2:]:
        yield line.removesuffix("\n").removesuffix("\r")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"


def _commit(branch: bytes, files: Iterable[tuple[str, Version | None]]) -> Iterator[bytes]:
    """In the language of `git fast-import`."""
    yield b"commit refs/heads/%s\ncommitter fleet-rlm <> 0 +0000\ndata 0\n" % branch
    for path, version in files:
        if version:
            quoted = b"".join(b"\\%03o" % byte for byte in os.fsencode(path))
            yield b'M %s inline "%s"\ndata %d\n' % (_GIT_MODES[version.mode], quoted, len(version.content))
            yield from (version.content, b"\n")
