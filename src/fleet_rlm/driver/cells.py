"""The namespace, and running source code in it."""

from __future__ import annotations

import _ast
import builtins
import os
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any, NoReturn

_DRIVER_FOLDER = os.path.dirname(__file__) + os.sep
_TRACEBACK_CHARS = 20_000
FUTURE_ANNOTATIONS = 0x1000000

_sources_before_linecache: dict[str, object] = {}


def new_namespace() -> dict[str, Any]:
    """A real `__main__`, where pickle, dataclasses and multiprocessing can find what cells define."""
    module = sys.modules["__main__"] = type(sys)("__main__")
    vars(module)["__builtins__"] = builtins
    return vars(module)


def register_source(source: str, name: str) -> list[str]:
    """Let tracebacks and `inspect` find it. Returns its lines."""
    lines = source.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    cache = getattr(sys.modules.get("linecache"), "cache", _sources_before_linecache)
    cache[name] = (len(source), None, [f"{line}\n" for line in lines], name)
    return lines


def share_sources(linecache: Any) -> None:
    linecache.cache.update(_sources_before_linecache)


def compile_cell(source: str, name: str, futures: int = 0) -> tuple[CodeType, CodeType | None]:
    """The cell's statements, and its last expression apart from them, unless a semicolon follows that."""
    flags = futures | _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    lines = register_source(source, name)
    try:
        tree: Any = compile(source, name, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
    except IndentationError:
        from textwrap import dedent

        if not source.lstrip("\n")[:1].isspace() or not (flush := dedent(source)).lstrip("\n")[:1].strip():
            raise
        return compile_cell(flush, name, futures)
    if "import " in source or "pytest" in source:
        with suppress(OSError):  # No descriptor may be left to read it with.
            from .reloading import with_refreshes

            tree.body = with_refreshes(tree.body, source)
    end = tree.body[-1] if tree.body else None
    expression = None
    if isinstance(end, _ast.Expr) and end.end_lineno:
        after = lines[end.end_lineno - 1].encode()[end.end_col_offset :]
        expression = None if after.lstrip().startswith(b";") else _ast.Expression(tree.body.pop().value)
    statements = compile(tree, name, "exec", flags, dont_inherit=True)
    return statements, compile(expression, name, "eval", flags, dont_inherit=True) if expression else None


def describe_error(error: BaseException) -> str:
    """A traceback with source lines and without the driver's frames."""
    try:
        import traceback
    except OSError:  # No descriptor is left to read it with.
        return f"{type(error).__name__}: {error}"

    report = traceback.TracebackException.from_exception(error)
    parts: list[Any] = [report]
    for part in parts:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_DRIVER_FOLDER)]
        parts += filter(None, [part.__cause__, part.__context__, *(getattr(part, "exceptions", None) or ())])
    # What leads to a cell's own code, such as the event loop of a cell that awaits.
    first = next((index for index, frame in enumerate(report.stack) if frame.filename.startswith("<cell ")), 0)
    del report.stack[:first]
    return clip("".join(report.format()).rstrip(), _TRACEBACK_CHARS)


def exit_with(error: BaseException | None) -> NoReturn:
    """End a process that a cell forked, as Python ends a script."""
    code: object = 1
    try:
        code = error and (error.code if isinstance(error, SystemExit) else describe_error(error))
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
    finally:
        os._exit((code or 0) & 255 if isinstance(code, int | None) else 1)


def clip(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    half = (limit + 1) // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters cut ...]\n{text[-half:]}"
