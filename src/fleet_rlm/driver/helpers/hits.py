"""What a search finds: plain lists, dicts and strings to code, which print as `rg -n` prints them.

A copy or a pickle is of the plain type, so that it opens anywhere.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Hit(dict):  # type: ignore[type-arg]
    """A line that `search_files` found."""

    __slots__ = ()

    def __repr__(self) -> str:
        is_as_found = self.keys() == {"path", "line", "text"}
        return "{path}:{line}:{text}".format_map(self) if is_as_found else super().__repr__()

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())


class Passage(str):
    """A line that `grep` found in a file, with those around it."""

    place: tuple[str, int, int]
    """The path, and the numbers of its first line and of the one that matches."""
    is_named: bool
    """Whether each line starts with its `path:line:`."""

    def __reduce__(self) -> Any:
        return str, (str(self),)


class Hits(list):  # type: ignore[type-arg]
    """All that one search found, or a part of that."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Hits(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return Hits([*self, *other]) if isinstance(other, list) else NotImplemented

    def __repr__(self) -> str:
        kinds = set(map(type, self))
        if kinds == {Hit}:
            return "\n".join(map(repr, self))
        return _passages(self) if kinds == {Passage} else super().__repr__()

    def __reduce__(self) -> Any:
        return list, (), None, iter(self)


def _passages(passages: list[Passage]) -> str:
    """Each line once: `:` marks a match, `-` a line around one, and `--` a gap."""
    lines: dict[tuple[str, int, str], bool] = {}
    for passage in passages:
        path, first, match = passage.place
        for number, line in enumerate(passage.split("\n"), first):
            key = path, number, line.removeprefix(f"{path}:{number}:") if passage.is_named else line
            lines[key] = lines.get(key) or number == match
    has_names = any(passage.is_named or passage.place[0] != passages[0].place[0] for passage in passages)
    has_context = any("\n" in passage for passage in passages)
    shown: list[str] = []
    previous = None
    for (path, number, line), is_match in lines.items():
        if has_context and previous not in (None, (path, number - 1)):
            shown.append("--")
        mark, previous = ":" if is_match else "-", (path, number)
        shown.append(f"{path + mark if has_names else ''}{number}{mark}{line}")
    return "\n".join(shown)
