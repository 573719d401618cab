"""What only the host's own cells call: to show a model an input that stays in the sandbox, and to run a script."""

from __future__ import annotations

import os
import reprlib
import sys
import threading

from ..cells import register_source
from ..folders import folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PREVIEW_CHARACTERS = 1000
_LISTED = 30


def _preview(value: Any) -> tuple[str, int, str]:
    """Its type, its length and a preview."""
    if isinstance(value, str):
        half = _PREVIEW_CHARACTERS // 2
        return "str", len(value), value if len(value) <= 2 * half else f"{value[:half]}...{value[-half:]}"
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 200
    size = f" of {len(value):,} items" if isinstance(value, (list, tuple, dict, set)) else ""
    return type(value).__name__ + size, _characters(value), brief.repr(value)


def _characters(value: Any) -> int:
    if isinstance(value, dict):
        return _characters(list(value.items()))
    if isinstance(value, (list, tuple, set)):
        return sum(map(_characters, value))
    return len(value if isinstance(value, (str, bytes)) else str(value))


def _enter_files(paths: list[str]) -> list[str]:
    """The paths by the names that their owner knows, as far as one working directory allows."""
    context = folder("context")
    if len(paths) == 1 and os.path.isdir(paths[0]):
        os.chdir(paths[0])
    elif paths and all(path.startswith(context + "/") for path in paths):
        os.chdir(context)
    here = os.getcwd()
    return ["." if path == here else path.removeprefix(here + "/") for path in paths]


def _preview_files(paths: list[str]) -> tuple[str, int, str]:
    from .previews import preview

    room = max(100, 4 * _PREVIEW_CHARACTERS // max(len(paths), 4))
    described = [preview(path, room) for path in paths[:_LISTED]]
    total = sum(size for size, _ in described) + sum(map(os.path.getsize, filter(os.path.isfile, paths[_LISTED:])))
    more = [f"... and {len(paths) - _LISTED:,} more"] if len(paths) > _LISTED else []
    return "list of paths", total, "\n\n".join([*(text for _, text in described), *more]) or "(none)"


def _run_script(source: str, name: str) -> None:
    """Run a file as `python FILE` does."""
    import atexit

    namespace = vars(sys.modules["__main__"])
    namespace["__file__"], sys.argv = name, [name]
    try:
        register_source(source, name)
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
    finally:
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            # Python's own two last steps. Joining threads by hand would wait for ever for an idle executor.
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
