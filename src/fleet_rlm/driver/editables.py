"""An editable install names the user's own folder, which cannot be read here. This aims it at the sandbox's copy."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

from .folders import INSTALLED, PROJECT_VARIABLE, STARTED_WITH


def redirect_editables() -> None:
    """For a Python that has read its `.pth` files."""
    environment = STARTED_WITH or os.environ
    if PROJECT_VARIABLE not in environment:
        return
    originals = environment[PROJECT_VARIABLE].split("\n")
    copy = os.path.join(environment["FLEET_RLM_ROOT"], "workspace")

    def moved(path: str) -> str:
        original = next((each for each in originals if _is_in(path, each)), None)
        is_of_python = any(_is_in(path, prefix) for prefix in {sys.prefix, sys.base_prefix} - {original})
        return copy + path[len(original) :] if original and not is_of_python else path

    installed = [entry for entry in sys.path if os.path.basename(entry) in INSTALLED]
    named = [path for packages in installed for path in _paths_named_in(packages) if moved(path) != path]
    sys.path[:] = [entry for entry in sys.path if entry not in named]
    first = sys.path.index(installed[0]) if installed else len(sys.path)
    sys.path[first:first] = dict.fromkeys(map(moved, named))

    for name, module in list(sys.modules.items()):
        if name.startswith("__editable___"):  # setuptools
            for table in getattr(module, "MAPPING", {}), getattr(module, "NAMESPACES", {}):
                for key, to in table.items():
                    table[key] = moved(to) if isinstance(to, str) else [*map(moved, to)]
        elif name == "editables.redirector":  # hatchling's exact mode, and PDM
            table = module.RedirectingFinder._redirections
            table.update({key: moved(to) for key, to in table.items()})


def _paths_named_in(packages: str) -> list[str]:
    """`site` has dropped those that do not exist here. A link is what `flit install --symlink` makes."""
    paths = []
    with suppress(OSError), os.scandir(packages) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.is_symlink():
                paths.append(os.path.dirname(os.readlink(entry)))
            elif entry.name.endswith(".pth") and entry.is_file():
                with open(entry, "rb") as file:
                    paths += [os.fsdecode(line.rstrip()) for line in file if not line.startswith((b"#", b"import "))]
    return [os.path.normpath(os.path.join(packages, path)) for path in paths]


def _is_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
