"""What the host has done in a sandbox apart from cells. Each job runs in a fresh worker, in the workspace."""

from __future__ import annotations

import os
import shutil
import tarfile

from .folders import folder
from .transfer import discard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def perform(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"value": globals()[name](**arguments)}
    except OSError as error:
        return {"errno": error.errno, "message": error.strerror or str(error), "path": error.filename}


def unpack(archive: str, place: str) -> None:
    """Unpack the host's archive into one of the driver's folders."""
    root = folder(place)
    with tarfile.open(os.path.join(folder("transfer"), archive[1:]), "r|*") as tar:
        # Not `extractall`, which sets modes with chmod: an offline sandbox ignores that.
        for member in tar:
            path = os.path.join(root, member.name)
            os.makedirs(path if member.isdir() else os.path.dirname(path), exist_ok=True)
            if member.issym():
                os.symlink(member.linkname, path)
            elif content := tar.extractfile(member):
                with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, member.mode), "wb") as file:
                    shutil.copyfileobj(content, file)
    discard(archive)
