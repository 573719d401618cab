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
    line = line.strip()
    if match := re.match(r"[!%](?:pip3?|conda|uv pip) +(install .*)", line):
        instead = f"run({'python -m pip ' + match[1]!r}), which needs a sandbox with pip and a network"
    elif match := re.match(r"%cd +(.*)", line):
        instead = f"os.chdir({match[1]!r})"
    elif match := re.match(r"(?:\w+ *= *)?!(?!=)(.+)|%((?:ls|pwd|cat)\b.*)", line):
        instead = f"run({(match[1] or match[2]).strip()!r}), which returns exit_code, stdout and stderr"
    elif re.match(r"%%(ba)?sh\b", line):
        instead = 'run("""the script""")'
    elif re.match(r"%%?time", line):
        instead = "time.perf_counter() before and after, or timeit.timeit(...)"
    elif re.match(r"%(matplotlib|(re)?load_ext|autoreload)", line):
        instead = "the cell without that line"
    elif re.match(r"%%?[a-z]", line):
        instead = "Python, or run(command) for a shell command"
    elif match := re.fullmatch(r"\?{1,2}([\w.]+)|([\w.]+)\?{1,2}", line):
        instead = f"help({match[1] or match[2]})"
    elif line.startswith(">>>"):
        instead = "the code without its prompts"
    else:
        return ""
    return f"\nCells are plain Python, without IPython's syntax. Write {instead}."
