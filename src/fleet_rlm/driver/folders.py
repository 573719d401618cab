"""Where things are in the sandbox."""

import os
from contextlib import suppress

STARTED_WITH: dict[str, str] = {}
"""The environment at the start. A cell may change it, and a fork server imports this before it is known."""
PROJECT_VARIABLE = "FLEET_RLM_PROJECT"
"""The host's folder that the workspace is a copy of, with a line for each of its names."""
INSTALLED = ("site-packages", "dist-packages")
_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


def folder(name: str) -> str:
    """One of the driver's folders. It is made on each use, since a cell may have removed it."""
    path = os.path.join(STARTED_WITH.get("FLEET_RLM_ROOT", ""), name)
    os.makedirs(path, exist_ok=True)
    return path


def pipe_paths(worker: str) -> list[str]:
    """A worker's messages in, messages out, stdout and stderr. They have names so that a forked copy can open them."""
    run = folder("run")
    return [f"{run}/{worker}.{end}" for end in ("in", "out", "stdout", "stderr")]


def working_folder(worker: str) -> str:
    """Where that worker's relative paths start, as it last noted."""
    root = STARTED_WITH.get("FLEET_RLM_ROOT") or "."
    try:
        return os.readlink(f"{root}/cwd/{worker}")  # Each cell and tool call would pay for `os.path.join`.
    except OSError:
        return f"{root}/workspace"


def note_working_folder(worker: str) -> None:
    """For the job that fetches a `File`, which runs while the worker is busy, or after it has gone."""
    with suppress(OSError):
        if (here := os.getcwd()) != working_folder(worker):
            os.symlink(here, draft := os.path.join(folder("cwd"), os.urandom(8).hex()))
            os.replace(draft, os.path.join(folder("cwd"), worker))


def is_library(path: str) -> bool:
    return (path + os.sep).startswith(_LIBRARIES) or any(part in path for part in INSTALLED)


def files_under(path: str) -> list[str]:
    """The files of a folder, outside `.git`. A file stands for itself."""
    found = [] if os.path.isdir(path) else [path]
    for parent, inner, names in os.walk(path):
        inner[:] = [name for name in inner if name != ".git"]
        found += [os.path.join(parent, name) for name in names]
    return found
