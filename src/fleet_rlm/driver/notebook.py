"""What a notebook gives its cells: `await`, `_`, `display` and `help`; and what to write for IPython's syntax."""

from __future__ import annotations

import builtins
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from types import CodeType
    from typing import Any

_CO_COROUTINE = 0x80
# The first that matches decides. Field 0 is what its group took, and `pip` is that as a call of pip.
_INSTEAD_OF_IPYTHON = {
    r"[!%](?:pip3?|conda|uv pip) +(install .*)": "run({pip!r}), which needs a sandbox with pip and a network",
    r"%cd +(.*)": "os.chdir({0!r})",
    r"(?:\w+ *= *)?!(?!=)(.+)|%((?:ls|pwd|cat)\b.*)": "run({0!r}), which returns exit_code, stdout and stderr",
    r"%%(ba)?sh\b": 'run("""the script""")',
    r"%%?time": "time.perf_counter() before and after, or timeit.timeit(...)",
    r"%(matplotlib|(re)?load_ext|autoreload)": "the cell without that line",
    r"%%?[a-z]": "Python, or run(command) for a shell command",
    r"\?{1,2}([\w.]+)$|([\w.]+)\?{1,2}$": "help({0})",
    r">>>": "the code without its prompts",
}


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


def advice_for(line: str) -> str:
    """For a line that does not compile: the plain Python, if it is IPython's syntax."""
    for syntax, instead in _INSTEAD_OF_IPYTHON.items():
        if match := re.match(syntax, line.strip()):
            taken = match[match.lastindex or 0]
            advice = instead.format(taken.strip(), pip=f"python -m pip {taken}")
            return f"\nCells are plain Python, without IPython's syntax. Write {advice}."
    return ""
