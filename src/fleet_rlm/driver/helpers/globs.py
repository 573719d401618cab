"""Globs as `rg -g` and the shell read them: `*`, `?`, `[a-z]`, `**`, `{a,b}`, and `!` to leave out."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable


def is_glob(path: str) -> bool:
    return any(sign in path for sign in "*?[{")


def without_braces(glob: str) -> list[str]:
    if not (group := re.search(r"\{([^{}]*,[^{}]*)\}|(?<=\*\.)\{(\w+)\}", glob)):
        return [glob]
    before, after = glob[: group.start()], glob[group.end() :]
    return [each for choice in (group[1] or group[2]).split(",") for each in without_braces(before + choice + after)]


def parts_of(path: str) -> list[str]:
    from unicodedata import normalize

    return [part for part in normalize("NFC", path).split("/") if part not in ("", ".")]


def matches(glob: list[str], parts: list[str]) -> bool:
    from fnmatch import fnmatchcase

    if not glob:
        return not parts
    if glob[0] == "**":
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

    def want(self, folder: list[str], inside: list[str]) -> bool:
        """A glob starts in the folder that is searched, or by naming that folder."""
        for wanted, glob in reversed(self._rules):
            starts = [at for at, name in enumerate(folder) if [name] == glob[:1]]
            if any(matches(glob, folder[at:] + inside) for at in (len(folder), *starts)):
                return wanted
        return self._otherwise
