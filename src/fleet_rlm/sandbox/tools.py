"""Serving a worker's calls of host tools."""

import asyncio
import builtins
import contextlib
import contextvars
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import dspy

from fleet_rlm.driver.cells import clip
from fleet_rlm.sandbox.transfer import Transfer

Invoke = Callable[[str, list[Any], dict[str, Any]], Any]

_tool_loop: contextvars.ContextVar[asyncio.AbstractEventLoop | None] = contextvars.ContextVar("loop", default=None)


@dataclass
class ToolScope:
    """How the calls of one cell are made."""

    invoke: Invoke
    context: contextvars.Context
    loop: asyncio.AbstractEventLoop | None
    """Where async tools run if the cell was awaited, since they may use what is bound to that loop."""
    abort: Callable[[BaseException], None]
    """Takes what a tool raised to end the run, such as KeyboardInterrupt."""


class ToolServer:
    """Runs each call on a thread, so that calls overlap and one that hangs holds up nothing.

    The threads are daemons: a ThreadPoolExecutor's would keep the program from ending.
    """

    def __init__(self, transfer: Transfer, reply: Callable[[str, str], None], max_calls: int) -> None:
        self._transfer = transfer
        self._reply = reply
        self._max_calls = max_calls
        self._calls: SimpleQueue[tuple[ToolScope, str, str] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._in_flight = 0

    def submit(self, scope: ToolScope, id: str, wire: str) -> None:
        with self._lock:
            if room := self._in_flight < self._max_calls:
                self._in_flight += 1
                self._calls.put((scope, id, wire))
                if self._in_flight > self._threads:
                    self._threads += 1
                    threading.Thread(target=self._serve, name="fleet-rlm-tool", daemon=True).start()
        if not room:
            self.refuse(id, f"More than {self._max_calls} tool calls are in flight (Limits.tool_calls).")

    def refuse(self, id: str, reason: str) -> None:
        self._reply(id, self._transfer.write(["RuntimeError", reason], trusted=True))

    def close(self) -> None:
        with self._lock:
            self._max_calls = 0
            for _ in range(self._threads):
                self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            scope, id, wire = call
            reply = scope.context.copy().run(self._answer, scope, wire)
            with self._lock:
                self._in_flight -= 1
            if reply:
                self._reply(id, reply)
            del call, scope

    def _answer(self, scope: ToolScope, wire: str) -> str:
        _tool_loop.set(scope.loop)
        try:
            name, args, kwargs = self._transfer.read(wire)
            # Under `dspy.streamify`, a model call fails on any thread that DSPy did not make itself.
            with dspy.context(send_stream=None) if dspy.settings.send_stream else contextlib.nullcontext():
                return self._transfer.write([None, scope.invoke(name, args, kwargs)])
        except Exception as error:
            builtin = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
            message = clip(f"{type(error).__name__}: {error}", 20_000)
            return self._transfer.write([builtin.__name__, message], trusted=True)
        except BaseException as error:
            scope.abort(error)
            return ""


def finish_awaitable(awaitable: Awaitable[Any]) -> Any:
    """The result of an async tool, from the thread that serves its call."""

    async def result() -> Any:
        return await awaitable

    if (loop := _tool_loop.get()) and loop.is_running():
        return asyncio.run_coroutine_threadsafe(result(), loop).result()
    return asyncio.run(result())
