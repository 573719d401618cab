"""Serving a worker's calls of host tools."""

import asyncio
import builtins
import contextvars
import inspect
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import dspy
from dspy.utils import BaseCallback

from fleet_rlm.driver.cells import clip
from fleet_rlm.sandbox.transfer import Transfer
from fleet_rlm.threads import CancelScope

Invoke = Callable[[str, list[Any], dict[str, Any]], Any]


@dataclass
class Caller:
    """Whoever runs a cell. Its tool calls are made on that one's behalf."""

    invoke: Invoke
    context: contextvars.Context
    scope: CancelScope
    loop: asyncio.AbstractEventLoop | None
    """Where async tools run if the cell was awaited, since they may use what is bound to that loop."""
    abort: Callable[[BaseException], None]
    """Takes what a tool raised to end the run, such as KeyboardInterrupt."""


class _ModelCallGuard(BaseCallback):
    def __init__(self, scope: CancelScope) -> None:
        self._scope = scope

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        self._scope.check()


def guard_model_calls(scope: CancelScope, **settings: Any) -> AbstractContextManager[None]:
    """Once `scope` is cancelled, the block starts no call of any DSPy model, even on the threads of `dspy.Parallel`."""
    callbacks = [_ModelCallGuard(scope), *dspy.settings.callbacks]
    guarded: AbstractContextManager[None] = dspy.context(callbacks=callbacks, **settings)
    return guarded


class _Call:
    """One call in flight. Once cancelled, it starts no model call, and an async tool is stopped."""

    def __init__(self, caller: Caller, id: str, wire: str) -> None:
        self.caller, self.id, self.wire = caller, id, wire
        self.scope = caller.scope.child()
        self.folders: list[tempfile.TemporaryDirectory[str]] = []

    async def finish(self, awaitable: Awaitable[Any]) -> Any:
        task = asyncio.current_task()
        assert task

        def stop() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                task.get_loop().call_soon_threadsafe(cancel_once)

        def cancel_once() -> None:
            if not task.cancelling():  # A second would cut its clean-up short.
                task.cancel()

        with self.scope.on_cancel(stop):
            return await awaitable


_current_call: contextvars.ContextVar[_Call] = contextvars.ContextVar("tool_call")


def folder_for_call() -> str:
    """A new folder, which lasts until the result of the current tool call has been sent."""
    folder = tempfile.TemporaryDirectory(prefix="fleet-rlm-call-", ignore_cleanup_errors=True)
    _current_call.get().folders.append(folder)
    return folder.name


def call_tool(tool: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a sync or async tool, on the thread that serves its call."""
    call = _current_call.get()
    # Under `dspy.streamify`, a model call fails on any thread that DSPy did not make itself.
    with call.scope.current(), guard_model_calls(call.scope, send_stream=None):
        result = tool(*args, **kwargs)
        if not inspect.isawaitable(result):
            return result
        loop = call.caller.loop
        try:
            if loop and loop.is_running():
                return asyncio.run_coroutine_threadsafe(call.finish(result), loop).result()
            return asyncio.run(call.finish(result))
        finally:
            call.scope.check()  # The cell must not take the cancel for an error of the tool, and go on.


def builtin_name(error: Exception) -> str:
    """That of its nearest built-in class, which is what a cell can catch it as."""
    builtin: type = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    return builtin.__name__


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

    def submit(self, caller: Caller, id: str, wire: str) -> None:
        """Start a call and return at once, or refuse it if too many are in flight."""
        with self._lock:
            has_room = len(self._in_flight) < self._max_calls
            if has_room:
                call = _Call(caller, id, wire)
                self._in_flight.add(call)
                self._queue.put(call)
                self._busy_threads += 1
                if self._busy_threads > self._threads:
                    self._threads += 1
                    threading.Thread(target=self._serve, name="fleet-rlm-tool", daemon=True).start()
        if not has_room:
            self.refuse(id, f"More than {self._max_calls} tool calls are in flight (Limits.tool_calls).")

    def refuse(self, id: str, reason: str) -> None:
        """Have the call raise a RuntimeError in the sandbox."""
        self._reply(id, self._transfer.write(["RuntimeError", reason], trusted=True))

    def abandon(self) -> None:
        """The callers of all calls in flight were stopped, or have died."""
        with self._lock:
            calls, self._in_flight = self._in_flight, set()
        for call in calls:
            call.scope.cancel()

    def close(self) -> None:
        """Cancel the calls in flight, refuse later ones, and let the threads end."""
        with self._lock:
            self._max_calls = 0
            for _ in range(self._threads):
                self._queue.put(None)
        self.abandon()

    def _serve(self) -> None:
        while call := self._queue.get():
            reply = call.caller.context.copy().run(self._answer, call)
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
            return self._transfer.write([None, call.caller.invoke(name, args, kwargs)])
        except Exception as error:
            message = clip(f"{type(error).__name__}: {error}", 20_000)
            return self._transfer.write([builtin_name(error), message], trusted=True)
        except BaseException as error:
            if call in self._in_flight:
                call.caller.abort(error)
            return ""
        finally:
            for folder in call.folders:
                folder.cleanup()
