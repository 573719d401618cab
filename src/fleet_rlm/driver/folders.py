"""Where things are in the sandbox."""

import os

# Read once: a cell may change the environment.
_ROOT = os.environ.get("FLEET_RLM_ROOT", "")


def folder(name: str) -> str:
    """One of the driver's folders. It is made on each use, since a cell may have removed it."""
    path = os.path.join(_ROOT, name)
    os.makedirs(path, exist_ok=True)
    return path


def pipe_paths(worker: str) -> list[str]:
    """A worker's messages in, messages out, stdout and stderr. They have names so that a forked copy can open them."""
    run = folder("run")
    return [f"{run}/{worker}.{end}" for end in ("in", "out", "stdout", "stderr")]
