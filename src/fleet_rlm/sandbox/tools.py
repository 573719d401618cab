"""Serving a worker's calls of host tools."""

import asyncio
import builtins
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import dspy
from dspy.utils.callback import BaseCallback

from fleet_rlm.driver.cells import clip
from fleet_rlm.sandbox.transfer import Transfer

Invoke = Callable[[str, list[Any], dict[str, Any]], Any]


@dataclass
class ToolScope:
    """How the calls of one cell are made."""

    invoke: Invoke
    context: contextvars.Context
    loop: asyncio.AbstractEventLoop | None
    """Where async tools run if the cell was awaited, since they may use what is bound to that loop."""
    abort: Callable[[BaseException], None]
    """Takes what a tool raised to end the run, such as KeyboardInterrupt."""


class Abandoned(BaseException):
    """Unwinds a tool whose result nobody waits for. DSPy would only log an `Exception` from a callback."""


class _Call(BaseCallback):
    """One call in flight. Once abandoned, it starts no model call, and an async tool is cancelled."""

    def __init__(self, scope: ToolScope, id: str, wire: str) -> None:
        self.scope, self.id, self.wire = scope, id, wire
        self.abandoned: Future[None] = Future()

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        if self.abandoned.done():
            raise Abandoned

    async def finish(self, awaitable: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(awaitable)
        loop = asyncio.get_running_loop()
        self.abandoned.add_done_callback(lambda _: task.done() or loop.call_soon_threadsafe(task.cancel))
        return await task


_current_call: contextvars.ContextVar[_Call] = contextvars.ContextVar("tool_call")


def call_tool(tool: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a sync or async tool, on the thread that serves its call."""
    call = _current_call.get()
    # Under `dspy.streamify`, a model call fails on any thread that DSPy did not make itself.
    with dspy.context(send_stream=None, callbacks=[call, *dspy.settings.callbacks]):
        result = tool(*args, **kwargs)
        if not inspect.isawaitable(result):
            return result
        if (loop := call.scope.loop) and loop.is_running():
            return asyncio.run_coroutine_threadsafe(call.finish(result), loop).result()
        return asyncio.run(call.finish(result))


class ToolServer:
    """Runs each call on a thread, so that calls overlap and one that hangs holds up nothing.

    The threads are daemons: a ThreadPoolExecutor's would keep the program from ending.
    """

    def __init__(self, transfer: Transfer, reply: Callable[[str, str], None], max_calls: int) -> None:
        self._transfer = transfer
        self._reply = reply
        self._max_calls = max_calls
        self._queue: SimpleQueue[_Call | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._in_flight: set[_Call] = set()
        self._threads = self._busy_threads = 0

    def submit(self, scope: ToolScope, id: str, wire: str) -> None:
        with self._lock:
            if room := len(self._in_flight) < self._max_calls:
                self._in_flight.add(call := _Call(scope, id, wire))
                self._queue.put(call)
                self._busy_threads += 1
                if self._busy_threads > self._threads:
                    self._threads += 1
                    threading.Thread(target=self._serve, name="fleet-rlm-tool", daemon=True).start()
        if not room:
            self.refuse(id, f"More than {self._max_calls} tool calls are in flight (Limits.tool_calls).")

    def refuse(self, id: str, reason: str) -> None:
        self._reply(id, self._transfer.write(["RuntimeError", reason], trusted=True))

    def abandon(self) -> None:
        """The callers of all calls in flight were stopped, or have died."""
        with self._lock:
            calls, self._in_flight = self._in_flight, set()
        for call in calls:
            call.abandoned.set_result(None)

    def close(self) -> None:
        with self._lock:
            self._max_calls = 0
            for _ in range(self._threads):
                self._queue.put(None)
        self.abandon()

    def _serve(self) -> None:
        while call := self._queue.get():
            reply = call.scope.context.copy().run(self._answer, call)
            with self._lock:
                self._busy_threads -= 1
                self._in_flight.discard(call)
            if reply:
                self._reply(call.id, reply)
            del call

    def _answer(self, call: _Call) -> str:
        _current_call.set(call)
        try:
            name, args, kwargs = self._transfer.read(call.wire)
            return self._transfer.write([None, call.scope.invoke(name, args, kwargs)])
        except Exception as error:
            builtin = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
            message = clip(f"{type(error).__name__}: {error}", 20_000)
            return self._transfer.write([builtin.__name__, message], trusted=True)
        except BaseException as error:
            if not call.abandoned.done():
                call.scope.abort(error)
            return ""
