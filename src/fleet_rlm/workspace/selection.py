"""Which of the host's files `context_paths` means, and what each is called in the sandbox."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from fleet_rlm.errors import ConfigurationError, WorkspaceError
from fleet_rlm.hosts import absolute, is_junction
from fleet_rlm.sandbox.archives import Entry, is_private
from fleet_rlm.sandbox.files import StrPath

LeftOut = Callable[[Path, str | None], object]
_Rules = list[tuple[str, GitIgnoreSpec]]


def name_roots(paths: Sequence[StrPath]) -> list[Entry]:
    """Each path under its own name, or with as many parent folders as it takes to tell it from the others."""
    # Either slip would send the working directory: "" is read as ".", and so is a character of "./logs".
    if isinstance(paths, str) or not isinstance(paths, Sequence) or "" in paths:
        raise ConfigurationError(f"context_paths must be a list of paths, none of them empty, not {paths!r:.200}.")
    roots = list(dict.fromkeys(Path(absolute(path)) for path in paths))
    for root in roots:
        if not root.exists():
            raise WorkspaceError(f"{root} does not exist.")
        if not (root.is_file() or root.is_dir()) or not root.name:
            raise WorkspaceError(f"{root} is not a file or folder that can be sent.")
    lengths = dict.fromkeys(roots, 1)
    while True:
        names = {root: root.parts[1:][-length:] for root, length in lengths.items()}
        by_start: dict[str, list[Path]] = {}
        for root, name in names.items():
            by_start.setdefault(name[0], []).append(root)
        # Names may start alike only if that is the same folder.
        clashing = [
            root
            for group in by_start.values()
            if len({root.parts[: -len(names[root])] for root in group}) > 1
            for root in group
            if lengths[root] < len(root.parts) - 1
        ]
        if not clashing:
            return [(root.resolve(), "/".join(name)) for root, name in names.items()]
        for root in clashing:
            lengths[root] += 1


def with_tree(paths: Sequence[StrPath], tree: Path | None) -> list[Entry]:
    """The roots of `paths`, and then `tree` unless it is one of them."""
    roots = name_roots(paths)
    return name_roots([*paths, tree]) if tree and tree not in dict(roots) else roots


def select(root: Path, name: str, left_out: LeftOut = lambda path, why: None) -> Iterator[Entry]:
    """A named file, whatever it is; of a folder, what its repo does not ignore, without `.git` and `.env*`."""
    yield root, name
    if root.is_dir():
        yield from _walk(root, root, name, _inherited_rules(root), left_out)


def leads_out(link: Path, root: Path) -> bool:
    """Whether a copy of `root` would lack what the link points at."""
    return link.readlink().is_absolute() or not Path(os.path.realpath(link)).is_relative_to(root)


def parse_ignore_rules(lines: Iterable[str]) -> GitIgnoreSpec:
    """git skips a line that is no pattern; pathspec refuses the whole file."""
    patterns: list[Any] = []
    for line in lines:
        rule = re.sub(r"\[[^][]*]", _without_backward_ranges, line)
        with suppress(ValueError, re.error):
            patterns += GitIgnoreSpec.from_lines([rule]).patterns
    return GitIgnoreSpec(patterns)


def _without_backward_ranges(brackets: re.Match[str]) -> str:
    """To git, `[a-Z]` is `[a]`."""
    return re.sub(r"(\w)-(\w)", lambda ends: ends[1] if ends[1] > ends[2] else ends[0], brackets[0])


def _walk(root: Path, folder: Path, name: str, rules: _Rules, left_out: LeftOut) -> Iterator[Entry]:
    rules = _rules_in(folder) + rules
    try:
        with os.scandir(folder) as listing:
            items = sorted(listing, key=lambda item: item.name)
    except OSError as error:
        left_out(folder, error.strerror)
        return
    for item in items:
        is_folder = item.is_dir(follow_symlinks=False)
        if is_private(item.name) or _is_ignored(item.path + "/" * is_folder, rules):
            continue
        path = folder / item.name
        if is_junction(path) or (item.is_symlink() and leads_out(path, root)):
            left_out(path, "it is a link that would lead nowhere in the sandbox")
            continue
        yield path, f"{name}/{item.name}"
        if is_folder:
            yield from _walk(root, path, f"{name}/{item.name}", rules, left_out)


def _inherited_rules(folder: Path) -> _Rules:
    """Those of the repo that the folder lies in, unless they ignore the folder itself, which the user asked for."""
    if (folder / ".git").exists():
        return []
    rules: _Rules = []
    for parent in folder.parents:
        rules += _rules_in(parent)
        if (parent / ".git").exists():
            return [] if _is_ignored(f"{folder}/", rules) else rules
    return []


def _rules_in(folder: Path) -> _Rules:
    rules = []
    for path in folder / ".gitignore", folder / ".git/info/exclude":
        with suppress(OSError):
            lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
            if any("\0" in line for line in lines):
                raise WorkspaceError(f"{path} is not UTF-8, so what it keeps private is unknown. Save it as UTF-8.")
            rules.append((os.path.join(folder, ""), parse_ignore_rules(lines)))
    return rules


def _is_ignored(path: str, rules: _Rules) -> bool:
    """The nearest file with an opinion decides."""
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)
