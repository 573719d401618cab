"""What a notebook gives its cells: `await`, `_`, `display` and `help`."""

from __future__ import annotations

import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from types import CodeType
    from typing import Any

_CO_COROUTINE = 0x80


class Notebook:
    def __init__(self) -> None:
        self._loop: AbstractEventLoop | None = None
        self._last_value: object = None
        vars(builtins).update(display=display, exit=sys.exit, quit=sys.exit)
        vars(builtins).setdefault("help", _help)

    def evaluate(self, statements: CodeType, last: CodeType | None, namespace: dict[str, Any]) -> object:
        namespace.pop("__warningregistry__", None)  # It goes by line number, and each cell has a line 1.
        if _awaits(statements) or (last and _awaits(last)):
            return self._evaluate_in_loop([statements, last], namespace)
        exec(statements, namespace)
        return eval(last, namespace) if last else None

    def remember(self, value: object) -> None:
        """As `_`, unless that has another use, such as gettext's. A variable of that name comes first anyway."""
        if value is not None and vars(builtins).get("_") is self._last_value:
            vars(builtins)["_"] = self._last_value = value

    def _evaluate_in_loop(self, parts: list[CodeType | None], namespace: dict[str, Any]) -> object:
        import asyncio

        async def cell() -> object:
            value = None
            for code in parts:
                value = code and (await eval(code, namespace) if _awaits(code) else eval(code, namespace))
            return value

        if self._loop is None or self._loop.is_closed():  # A rollback closes it.
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(cell())
        try:
            return self._loop.run_until_complete(task)
        finally:
            if task.cancel():  # It was interrupted, and must not go on in a later cell.
                self._loop.run_until_complete(asyncio.wait([task]))
            if not task.cancelled():
                task.exception()  # Or asyncio would log a SystemExit as never seen.


def display(*values: object, **_: object) -> None:
    """Print each value as a cell's last expression is shown."""
    for value in values:
        print(value if isinstance(value, str) else repr(value))


def _help(*subject: object) -> None:
    import pydoc

    pydoc.help(*subject)


def _awaits(code: CodeType) -> bool:
    return bool(code.co_flags & _CO_COROUTINE)
