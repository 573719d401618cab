"""Makes `fork` the default of `multiprocessing`, once a cell imports that: importing it at start would be slow.

Python 3.14 defaults to `forkserver`, and macOS to `spawn`. Neither can find the functions that cells define.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

_MODULE = "multiprocessing.context"


def default_to_fork() -> None:
    if _MODULE in sys.modules:
        _set_default(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


def _set_default(context: Any) -> None:
    # Not `set_start_method`, which can be called only once: that is left to the cells.
    context._default_context._default_context = context._concrete_contexts["fork"]


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_set_default(module: Any) -> None:
            execute(module)
            if module.__name__ == _MODULE:  # The loader of a zipped library serves every module.
                _set_default(module)

        spec.loader.exec_module = execute_and_set_default
        return spec  # type: ignore[no-any-return]
