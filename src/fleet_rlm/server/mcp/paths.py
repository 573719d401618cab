"""A call's `paths`, which may be globs, and their names under the roots. It all blocks."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fleet_rlm.driver.helpers.globs import matches, parts_of, without_braces
from fleet_rlm.server.access import Access, offered
from fleet_rlm.server.config import MCPRuntimeConfig
from fleet_rlm.server.errors import ApiError
from fleet_rlm.workspace.selection import select

MAX_MATCHES = 1000
_MAX_CHOICES = 64
_MAX_DOUBLE_STARS = 3
_WILD = re.compile(r"[*?\[{]")


def without_roots(config: MCPRuntimeConfig, message: str) -> str:
    """The message of a failure, as a client may see it."""
    for root in config.roots if config.is_shared else ():
        message = message.replace(f"{root}{os.sep}", "").replace(str(root), ".")
    return message


def expand(access: Access, given: Iterable[str]) -> list[Path]:
    """The real paths that these mean. What exists under its very name, such as `app/[id].tsx`, is no glob."""
    paths: list[Path] = []
    room = MAX_MATCHES
    for name in given:
        try:
            paths.append(access.path(name))
        except ApiError as error:
            if error.code != "not_found" or not _WILD.search(name):
                raise
            found = list(islice(_matches(access, name), room + 1))
            if not found:
                message = f"Nothing matches {name}. Only ** looks into folders, and globs skip what git ignores."
                raise ApiError(404, "not_found", f"{message} {offered(access.config)}") from None
            if (room := room - len(found)) < 0:
                message = f"With {name}, the globs match more than {MAX_MATCHES:,} paths. Name a folder instead."
                raise ApiError(413, "too_large", message) from None
            paths += found
    return list(dict.fromkeys(paths))


def under_root(config: MCPRuntimeConfig, path: Path) -> tuple[Path, str] | None:
    """The first root that has this real path, and the rest of the path, which is empty for the root itself."""
    root = next((root for root in config.roots if path.is_relative_to(root)), None)
    return (root, "/".join(path.relative_to(root).parts)) if root else None


def _matches(access: Access, glob: str) -> Iterator[Path]:
    choices = math.prod(group.count(",") + 1 for group in glob.split("{")[1:])
    if choices > _MAX_CHOICES or glob.count("**") > _MAX_DOUBLE_STARS or glob.count("{") > _MAX_CHOICES:
        limits = f"{_MAX_CHOICES} choices in braces, and ** {_MAX_DOUBLE_STARS} times"
        raise ApiError(422, "invalid_request", f"A glob may have at most {limits}.")
    for choice in without_braces(glob.replace(os.sep, "/")):
        start, slash, _ = _WILD.split(choice)[0].rpartition("/")
        rest = parts_of(choice[len(start) :])
        for folder in dict.fromkeys(root / os.path.expanduser(start + slash) for root in access.config.roots):
            with suppress(ApiError):
                yield from _matches_in(access, access.path(str(folder)), rest)


def _matches_in(access: Access, folder: Path, glob: list[str]) -> Iterator[Path]:
    links: list[Path] = []  # One that leaves this folder may yet stay in a root.
    taken: Path | None = None
    for entries in (path for path, _ in select(folder, ".", lambda path, _: links.append(path))), links:
        for path in entries:
            is_taken = taken is not None and path.is_relative_to(taken)
            if not is_taken and matches(glob, parts_of(path.relative_to(folder).as_posix())):
                with suppress(ApiError):
                    yield access.path(str(taken := path))
