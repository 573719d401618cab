"""Where a cell's `import` looks. The rest is in `imports`, which is loaded only once a cell has use for it."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import FileFinder

_INSTALLED = ("site-packages", "dist-packages")
_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


def prefer_workspace(workspace: str) -> None:
    """Before installed packages, but after the standard library, which a repo's `types.py` would break."""
    installed = (index for index, entry in enumerate(sys.path) if os.path.basename(entry) in _INSTALLED)
    first = next(installed, len(sys.path))
    sys.path[first:first] = ["", workspace]
    sys.path_hooks.insert(0, _finder_for)


def is_library(path: str) -> bool:
    return (path + os.sep).startswith(_LIBRARIES) or any(part in path for part in _INSTALLED)


def _finder_for(path: str) -> FileFinder:
    if is_library(path) or not os.path.isdir(path):
        raise ImportError("This is left to Python's own finders.")
    from .imports import watching_finder

    return watching_finder(path)
