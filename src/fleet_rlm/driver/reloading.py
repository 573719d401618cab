"""Making a cell's `import` give the workspace's code, as it is on disk now."""

from __future__ import annotations

import _ast
import builtins
import os
import re
import sys
from contextlib import suppress
from importlib import machinery, reload

from .folders import is_library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

_ALL = "*"

_Stamp = tuple[int, int, int]
_loaded: dict[str, tuple[str, _Stamp | None]] = {}
"""The file of each module that is not installed, and its state when it was read."""
_asked: set[str] = set()
"""What the running cell has imported."""


def with_refreshes(statements: list[Any], source: str) -> list[Any]:
    """A cell's statements, with a call before each that imports. The cell may itself write what it then imports."""
    vars(builtins)["_before_import"] = _before_import
    refreshed = []
    for statement in statements:
        # A module's top level should not run twice for a cell that reloads it itself.
        if "reload(" not in source and (names := _imported_by(statement)):
            call = "\n" * (statement.lineno - 1) + f"_before_import({sorted(names)!r})"
            tree: Any = compile(call, "<import>", "exec", _ast.PyCF_ONLY_AST)
            refreshed += tree.body
        refreshed.append(statement)
    return refreshed


def report(workspace: str) -> None:
    """After a cell: name the workspace's code that is not the code which runs."""
    if _loaded and (edited := _files_of(_changed())):
        _tell(f"Changed since it was imported: {edited}. The old code runs until a cell imports it again.")
    while _asked:
        if (name := _asked.pop()) in sys.modules and name not in _loaded:
            origin = str(getattr(sys.modules[name], "__file__", "Python's own"))
            for file in (f"{name}.py", f"{name}/__init__.py", f"src/{name}/__init__.py"):
                if not origin.startswith(workspace) and os.path.isfile(os.path.join(workspace, file)):
                    _tell(f"`import {name}` gave {origin}, not the workspace's {file}.")


def _before_import(names: list[str]) -> None:
    _asked.update(names)
    if _ALL in names:
        _forget_tests()
    changed = _changed()
    outdated = _with_importers(changed) if changed else []
    if _ALL not in names and not any(name.partition(".")[0] in names for name in outdated):
        return
    for name in outdated:  # If one fails to load, the rest are still due.
        _loaded[name] = (_loaded[name][0], (0, 0, 0))
    for name in outdated:
        _reload(name)
    if edited := _files_of(changed):
        _tell(f"Reloaded after a change: {edited}. Objects and `from` imports made earlier keep the old code.")


def _forget_tests() -> None:
    """pytest loads tests with a loader of its own, and a second `pytest.main()` would run those of the first."""
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if type(module) is type(sys) else None
        if spec and type(spec.loader).__name__ == "AssertionRewritingHook" and not is_library(spec.origin):
            del sys.modules[name]
            _loaded.pop(name, None)
            vars(sys.modules.get(spec.parent, module)).pop(name.rpartition(".")[2], None)


def _changed() -> list[str]:
    return [name for name, (path, stamp) in list(_loaded.items()) if name in sys.modules and _stamp(path) != stamp]


def _files_of(names: list[str]) -> str:
    paths = [_loaded[name][0] for name in names if name in _loaded]
    return ", ".join([path for path in paths if os.path.exists(path)][:10])


class _Loader(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        stamp = _stamp(self.path)
        if _loaded.get(fullname, (self.path, stamp)) != (self.path, stamp):
            from importlib.util import cache_from_source

            with suppress(OSError):  # Bytecode passes for current after an edit of the same size in the same second.
                os.unlink(cache_from_source(self.path))
        _loaded[fullname] = (self.path, stamp)
        return super().get_code(fullname)


def watching_finder(path: str) -> machinery.FileFinder:
    return machinery.FileFinder(
        path,
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (_Loader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )


def _with_importers(changed: list[str]) -> list[str]:
    """Each after those that it imports. An importer may hold their old functions and constants."""
    from graphlib import CycleError, TopologicalSorter

    words = {name: _words_of_imports(_loaded[name][0]) for name in list(sys.modules) if name in _loaded}
    needs: dict[str, list[str]] = {name: [] for name in changed}
    for name in (outdated := list(changed)):
        for importer in words:
            if importer != name and name.rpartition(".")[2] in words[importer]:
                if importer not in needs:
                    outdated.append(importer)
                needs.setdefault(importer, []).append(name)
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        return [name for name in words if name in needs]  # the order in which they first finished loading


def _words_of_imports(path: str) -> set[str]:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        statements = re.findall(r"(?m)^[ \t]*(?:from|import) [^(\n]*(?:\([^)]*)?", file.read())
        return set(re.findall(r"\w+", " ".join(statements)))
    return set()


def _reload(name: str) -> None:
    module, (path, _) = sys.modules[name], _loaded[name]
    if not os.path.exists(path):
        del sys.modules[name], _loaded[name]
        return
    before = dict(vars(module))
    for key in before:  # Or a function that was deleted would still be there.
        if not key.startswith("__") and f"{name}.{key}" not in sys.modules:
            del vars(module)[key]
    try:
        reload(module)
    except BaseException:
        vars(module).update(before)
        _loaded[name] = (path, None)
        raise


def _imported_by(statement: Any) -> set[str]:
    names, nodes = set(), [statement]
    for node in nodes:
        match node:
            case _ast.Import(names=aliases):
                names |= {alias.name.partition(".")[0] for alias in aliases}
            case _ast.ImportFrom(module=str(module)) if module != "__future__":
                names.add(module.partition(".")[0])
            case _ast.Attribute(value=_ast.Name(id="pytest"), attr="main"):
                names.add(_ALL)
            case _ast.AST():
                nodes += vars(node).values()
            case list():
                nodes += node
    return names


def _stamp(path: str) -> _Stamp | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tell(notice: str) -> None:
    with suppress(OSError):
        os.write(2, f"[{notice}]\n".encode(errors="replace"))
