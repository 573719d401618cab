"""What a cell made besides text: matplotlib figures, and files in the artifacts folder."""

from __future__ import annotations

import io
import itertools
import json
import os
import stat
import sys
from binascii import crc32
from contextlib import suppress

from .folders import folder
from .transfer import Transfer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def survey_artifacts() -> dict[str, list[int]]:
    """The size and time of change of each file and link."""
    root = folder("artifacts")
    found = {}
    for parent, inner, names in os.walk(root):
        for path in (os.path.join(parent, name) for name in (*names, *inner)):
            with suppress(OSError):
                if not stat.S_ISDIR((status := os.lstat(path)).st_mode):
                    found[os.path.relpath(path, root)] = [status.st_size, status.st_ctime_ns]
    return found


def stamp(survey: dict[str, list[int]]) -> str:
    """A few characters that change with the folder. None for an empty one."""
    return str(crc32(json.dumps(survey, sort_keys=True).encode())) if survey else ""


def new_artifacts(before: dict[str, list[int]], room: int) -> dict[str, bytes]:
    """For a cell's own result."""
    artifacts, left = _read_changes(before, survey_artifacts(), room, sys.maxsize, follow_links=True)
    for name, why in left.items():
        print(f"[The artifact {name} is not in the result: {why}; fetch it with session.download]", file=sys.stderr)
    return artifacts


def pack_changes(seen: str, room: int, count: int) -> str:
    """For a run: the wire of the folder's survey, its stamp, the files that are new since `seen`, and those left."""
    now = survey_artifacts()
    changes = _read_changes(json.loads(seen), now, room, count, follow_links=False)
    return Transfer(0, 4).write([json.dumps(now), stamp(now), *changes], trusted=True)


def _read_changes(
    before: dict[str, list[int]], now: dict[str, list[int]], room: int, count: int, *, follow_links: bool
) -> tuple[dict[str, bytes], dict[str, str]]:
    files: dict[str, bytes] = {}
    left = {}
    for name in sorted(name for name, state in now.items() if before.get(name) != state):
        path = os.path.join(folder("artifacts"), name)
        try:
            status = os.stat(path, follow_symlinks=follow_links)
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is a link or a special file")
            if status.st_size > room:
                raise OSError("it is past Limits.artifact_bytes")
            if len(files) == count:
                raise OSError("there are too many files")
            with open(path, "rb") as file:
                files[name] = file.read(status.st_size)
            room -= status.st_size
        except OSError as error:
            left[name] = error.strerror or str(error)
    return files, left


def take_figures(value: object, *, as_files: bool) -> list[bytes]:
    """The open figures as PNG. They are closed, as in a notebook, so that the next cell starts a new one.

    With `as_files`, each is also in the artifacts folder afterwards, once.
    """
    figures = []
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
        pyplot.close("all")
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())) and value not in figures:
        figures.append(value)
    images = []
    for figure in figures:
        image = io.BytesIO()
        try:
            figure.savefig(image, format="png", bbox_inches="tight")
            images.append(image.getvalue())
            if as_files and not _offer_saved(figure):
                any(_add(f"figure-{number}.png", images[-1]) for number in itertools.count(1))
        except Exception as error:
            print(f"[A figure could not be drawn: {error}]", file=sys.stderr)
    return images


def note_saves(module: Any) -> None:
    """Have each figure of `matplotlib.figure` remember the files that it was saved as."""
    import functools

    real = module.Figure.savefig

    @functools.wraps(real)
    def savefig(self: Any, fname: Any, *args: Any, **options: Any) -> Any:
        result = real(self, fname, *args, **options)
        with suppress(TypeError, AttributeError):  # It has no path.
            path = os.path.realpath(fname if isinstance(fname, str | os.PathLike) else fname.name)
            suffix = "" if os.path.exists(path) else f".{module.mpl.rcParams['savefig.format']}"
            vars(self).setdefault("_saved_as", []).append(path + suffix)
        return result

    module.Figure.savefig = savefig


def _offer_saved(figure: Any) -> bool:
    """Whether the artifacts folder has, or could be given, a file that code saved this figure as."""
    root = os.path.realpath(folder("artifacts")) + os.sep
    saved = vars(figure).pop("_saved_as", [])
    if any(path.startswith(root) for path in saved):
        return True
    for path in reversed(saved):
        name = os.path.basename(path)
        if not os.path.isfile(path):
            return os.path.isfile(root + name)  # It was moved there.
        with suppress(OSError), open(path, "rb") as file:
            if _add(name, content := file.read()):
                return True
            with open(root + name, "rb") as namesake:
                return namesake.read() == content
    return False


def _add(name: str, content: bytes) -> bool:
    """False if the name is taken."""
    with suppress(FileExistsError), open(os.path.join(folder("artifacts"), name), "xb") as file:
        file.write(content)
        return True
    return False
