"""Which files a path or a glob means. This is loaded on first use.

Globs are as `rg -g` and the shell read them: `*`, `?`, `[a-z]`, `**`, `{a,b}`, and `!` to leave out.
"""

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from unicodedata import normalize

LeftOut = dict[str, set[str]]
"""The names of what a search passed over, by the reason."""


def without_braces(glob: str) -> list[str]:
    if not (group := re.search(r"\{([^{}]*,[^{}]*)\}|(?<=\*\.)\{(\w+)\}", glob)):
        return [glob]
    before, after = glob[: group.start()], glob[group.end() :]
    return [each for choice in (group[1] or group[2]).split(",") for each in without_braces(before + choice + after)]


def parts_of(path: str) -> list[str]:
    return [part for part in normalize("NFC", path).split("/") if part not in ("", ".")]


def matches(glob: list[str], parts: list[str]) -> bool:
    if not glob:
        return not parts
    if glob[0] == "**":
        if "**" not in glob[1:]:
            return matches(glob[1:], parts[max(0, len(parts) - len(glob) + 1) :])
        return any(matches(glob[1:], parts[skipped:]) for skipped in range(len(parts) + 1))
    # A name may itself have brackets, as in app/[id]/page.tsx.
    fits = bool(parts) and (parts[0] == glob[0] or fnmatchcase(parts[0], glob[0].replace("[^", "[!")))
    return fits and matches(glob[1:], parts[1:])


class Globs:
    """The last that matches a file decides. If none does, it is wanted only if they all leave out."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._rules: list[tuple[bool, list[str]]] = []
        for given in globs:
            wanted = not given.startswith("!")
            for glob in without_braces(given.removeprefix("!") or "*"):
                if glob.startswith(("../", "~/")) or (wanted and glob.startswith("/")):
                    raise ValueError(
                        f"The glob {glob!r} is absolute, or leaves the folder. "
                        "Give its folder as `path`, and the rest as the glob."
                    )
                parts = parts_of(glob) if "/" in glob.rstrip("/") else ["**", *parts_of(glob)]
                if not glob.endswith("/"):
                    self._rules.append((wanted, parts))
                if not wanted or glob.endswith("/"):
                    self._rules.append((wanted, [*parts, "*", "**"]))
        self._otherwise = not any(wanted for wanted, _ in self._rules)
        if self._rules == [(True, ["**", "*"])]:  # The default, which need not be tried on each of many files.
            self._rules, self._otherwise = [], True

    def want(self, folder: list[str], rest: str) -> bool:
        """A glob starts in the folder that is searched, or by naming that folder."""
        for wanted, glob in reversed(self._rules):
            starts = [at for at, name in enumerate(folder) if [name] == glob[:1]]
            if any(matches(glob, folder[at:] + parts_of(rest)) for at in (len(folder), *starts)):
                return wanted
        return self._otherwise


def select(globs: list[str], paths: Iterable[str], left_out: LeftOut) -> list[str]:
    """The files under these paths that the globs want."""
    want = Globs(globs).want
    found: dict[str, None] = {}
    passed_over = False
    for name in paths:
        under = []
        for root, inside, shown, trouble in _entries(name, left_out):
            if not want(root, inside):
                passed_over = True
            elif trouble:
                left_out[trouble].add(shown)
            else:
                under.append(shown)
        found |= dict.fromkeys(sorted(under))
    if passed_over and not found:
        left_out["every file, as none matches"] = set(globs)
    return list(found)


def _entries(path: str, left_out: LeftOut) -> list[tuple[list[str], str, str, str]]:
    """Of each file that a path means: the parts of the folder, the rest, its name, and why it is unreadable."""
    if os.path.isfile(path):
        *parents, name = parts_of(path)
        return [(parents, name, path, "")]
    if os.path.isdir(path):
        return list(_walk(path, left_out))
    found = []
    for choice in without_braces(path):
        root, rest = choice, list[str]()
        while root and not os.path.exists(root):
            root, last = os.path.split(root)
            rest = parts_of(last) + rest
        if not rest:
            found += _entries(root or ".", left_out)
        elif os.path.isdir(root or "."):
            found += [entry for entry in _walk(root or ".", left_out) if matches([*rest, "**"], parts_of(entry[1]))]
    if not found:
        raise FileNotFoundError(f"No file matches {path!r}. As in the shell, only ** looks into folders.")
    return found


def _walk(root: str, left_out: LeftOut) -> Iterator[tuple[list[str], str, str, str]]:
    folders, root_parts = [root], parts_of(root)
    for parent in folders:
        try:
            entries = list(os.scandir(parent))
        except OSError:
            if parent is root:
                raise
            left_out["what cannot be read"].add(parent.removeprefix("./"))
            continue
        for entry in entries:
            shown = entry.path.removeprefix("./")
            if entry.is_dir(follow_symlinks=False):
                if entry.name != ".git":
                    folders.append(entry.path)
            elif entry.is_file(follow_symlinks=False) or os.path.isfile(entry):
                yield root_parts, entry.path[len(root) :], shown, ""
            elif os.path.isdir(entry):
                left_out["links to folders"].add(shown)
            else:
                yield root_parts, entry.path[len(root) :], shown, "broken links and special files"
