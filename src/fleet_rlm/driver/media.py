"""What a cell made besides text: matplotlib figures, and files in the artifacts folder."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress

from .folders import folder


def survey_artifacts() -> dict[str, tuple[int, int]]:
    """Each file's size and time of change."""
    root = folder("artifacts")
    found = {}
    for parent, _, names in os.walk(root):
        for path in filter(os.path.isfile, (os.path.join(parent, name) for name in names)):
            with suppress(OSError):
                status = os.stat(path)
                found[os.path.relpath(path, root)] = (status.st_size, status.st_ctime_ns)
    return found


def new_artifacts(before: dict[str, tuple[int, int]], room: int) -> dict[str, bytes]:
    artifacts = {}
    for name, state in sorted(survey_artifacts().items()):
        if before.get(name) == state:
            continue
        try:
            if state[0] > room:
                raise OSError("it is past Limits.artifact_bytes; fetch it with session.download")
            with open(os.path.join(folder("artifacts"), name), "rb") as file:
                artifacts[name] = file.read(state[0])
            room -= state[0]
        except OSError as error:
            print(f"[The artifact {name} is not in the result: {error}]", file=sys.stderr)
    return artifacts


def take_figures(value: object) -> list[bytes]:
    """The open figures as PNG. They are closed, as in a notebook, so that the next cell starts a new one."""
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
        except Exception as error:
            print(f"[A figure could not be drawn: {error}]", file=sys.stderr)
    return images
