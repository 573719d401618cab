"""Where a cell's `import` looks, and the hooks on it. `reloading` is loaded only once a cell has use for it."""

from __future__ import annotations

import os
import sys

from .folders import INSTALLED, PROJECT_VARIABLE, STARTED_WITH, folder, is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import FileFinder
    from typing import Any

_SITECUSTOMIZE = f"""\
import sys
sys.modules[{__package__!r}] = type(sys)({__package__!r})
sys.modules[{__package__!r}].__path__ = [{os.path.dirname(__file__)!r}]
from {__name__} import run_shadowed_sitecustomize
run_shadowed_sitecustomize()
"""


def prefer_workspace(workspace: str) -> None:
    """Before installed packages, but after the standard library, which a repo's `types.py` would break."""
    if PROJECT_VARIABLE in STARTED_WITH:
        from .editables import redirect_editables

        redirect_editables()
    installed = (index for index, entry in enumerate(sys.path) if os.path.basename(entry) in INSTALLED)
    first = next(installed, len(sys.path))
    sys.path[first:first] = ["", workspace, *_offer_projects()]
    sys.path_hooks.insert(0, _finder_for)


def _offer_projects() -> list[str]:
    """The folder of the spec's local projects, if it has any. Subprocesses get them too, and their commands."""
    if not os.path.isdir(packages := folder("") + "projects/site-packages"):
        return []
    for name, path in ("PYTHONPATH", packages), ("PATH", folder("projects/bin")):
        os.environ[name] = os.pathsep.join(filter(None, [path, os.environ.get(name)]))
    return [packages]


def call_in_each_python(function: Callable[[], None]) -> None:
    """Have each Python that a cell or a command starts call this function of the driver first."""
    site = folder("site")
    with open(f"{site}/sitecustomize.py", "a", encoding="utf-8") as file:
        if not file.tell():
            file.write(_SITECUSTOMIZE)
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), site]))
        file.write(f"from {function.__module__} import {function.__name__}\n{function.__name__}()\n")


def run_shadowed_sitecustomize() -> None:
    """Python runs only the first that it finds, and an environment may have its own."""
    for packages in sys.path:
        theirs = f"{packages}/sitecustomize.py"
        if os.path.basename(packages) in INSTALLED and os.access(theirs, os.R_OK):
            import runpy

            runpy.run_path(theirs, run_name="sitecustomize")
            return


def _finder_for(path: str) -> FileFinder:
    if is_library(path) or not os.path.isdir(path):
        raise ImportError("This is left to Python's own finders.")
    from .reloading import watching_finder

    return watching_finder(path)


def when_imported(name: str, prepare: Callable[[Any], None]) -> None:
    """Change a module of the standard library once a cell imports it: importing it at start would be slow."""
    if name in sys.modules:
        prepare(sys.modules[name])
    else:
        sys.meta_path.insert(0, _PreparingFinder(name, prepare))


class _PreparingFinder:
    def __init__(self, name: str, prepare: Callable[[Any], None]) -> None:
        self._name = name
        self._prepare = prepare

    def find_spec(self, name: str, path: Any, target: object = None) -> Any:
        if name != self._name:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_prepare(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # The loader of a zipped library serves every module.
                self._prepare(module)

        spec.loader.exec_module = execute_and_prepare
        return spec
