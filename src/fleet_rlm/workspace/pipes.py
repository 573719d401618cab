"""Pipes that are named as inputs, such as `<(kubectl logs api)`. One can be read only once, so a file stands in."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fleet_rlm.driver.helpers.formats import binary_kind, compression_of
from fleet_rlm.driver.helpers.lines import head_of
from fleet_rlm.errors import WorkspaceError
from fleet_rlm.forks import finalize_here
from fleet_rlm.sandbox.files import StrPath

_TAR_SUFFIXES = {None: ".tar", "gzip": ".tar.gz", "bzip2": ".tar.bz2", "xz": ".tar.xz"}
SPOOLS = "fleet-rlm-pipe-", "fleet-rlm-stdin-"
"""How the folders start that hold what came through a pipe."""


class _Copy(str):
    """The path of a file that lasts as long as this object is held."""


def is_pipe(path: StrPath) -> bool:
    return os.path.exists(full := os.path.expanduser(path)) and Path(full).is_fifo()


def is_spooled(path: StrPath) -> bool:
    """Whether it is the copy of a pipe, and so no file of the user's."""
    return Path(path).parent.name.startswith(SPOOLS)


def with_pipes_read(paths: Sequence[StrPath]) -> Sequence[StrPath]:
    """With a copy in place of each pipe. Hold the result for as long as the copies are needed."""
    if not isinstance(paths, list | tuple):  # `name_roots` says what is wrong with it.
        return paths
    pipes = dict.fromkeys(path for path in paths if isinstance(path, str | os.PathLike) and is_pipe(path))
    copies = {pipe: _read(Path(pipe).expanduser()) for pipe in pipes}
    return [copies.get(path) or path for path in paths] if copies else paths


def with_context_read(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The same for an interpreter's keywords, when many are to be made from them."""
    return {name: with_pipes_read(value) if name == "context_paths" else value for name, value in keywords.items()}


def with_archive_suffix(copy: Path) -> Path:
    """Renames the copy of a pipe that has no suffix to say that it is an archive, so that it reads like a folder."""
    with copy.open("rb") as file:
        suffixes = {"a zip archive": ".zip", "a tar archive": _TAR_SUFFIXES[compression_of(file.read(10))]}
    suffix = None if copy.suffix else suffixes.get(binary_kind(head_of(copy)) or "")
    return copy.rename(copy.with_suffix(suffix)) if suffix else copy


def _read(pipe: Path) -> _Copy:
    folder = tempfile.mkdtemp(prefix=SPOOLS[0])
    # The shell's is /dev/fd/63, and "63:12" would be taken for a time, not a citation.
    path = Path(folder, f"pipe-{pipe.name}" if pipe.name.isdigit() else pipe.name)
    try:
        with pipe.open("rb") as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
        if not path.stat().st_size:
            raise WorkspaceError(f"Nothing came through the pipe {pipe}. Its command failed, or it was read before.")
        copy = _Copy(with_archive_suffix(path))
    except BaseException as error:
        shutil.rmtree(folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise WorkspaceError(f"{pipe} cannot be read: {error.strerror}.") from None
        raise
    finalize_here(copy, lambda: shutil.rmtree(folder, ignore_errors=True))
    return copy
