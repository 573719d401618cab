"""Bounds on a stranger's `.gitignore`. Each line is a regular expression, and no other thread runs while one does."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.units import in_units
from fleet_rlm.workspace.kept_out import fold

_MOST_BYTES = 200_000
_MOST_WILDCARDS = 3
"""Each one more can make a match some sixty times slower. Those that begin a line as `**/`, or end it, cost little."""


def check_ignore_rules(files: Mapping[str, Path]) -> None:
    """Refuse an upload whose rules could stall the server. `files` has each name in it, and where that is now."""
    paths = [path for name, path in files.items() if fold(PurePosixPath(name).name) == ".gitignore"]
    if sum(path.stat().st_size for path in paths) > _MOST_BYTES:
        raise _refusal(f"{in_units(_MOST_BYTES)} in all")
    for path in paths:
        for line in path.read_text("utf-8-sig", "replace").splitlines():
            wildcards = re.findall(r"\*+", line.removeprefix("!").removeprefix("**/").rstrip("*"))
            if len(wildcards) > _MOST_WILDCARDS and not line.startswith("#"):
                raise _refusal(f"{_MOST_WILDCARDS} wildcards in a line, unlike {line!r:.100}")


def _refusal(limit: str) -> ApiError:
    return ApiError(422, "invalid_request", f"On this server, .gitignore files may have {limit}. Send it as a .zip.")
