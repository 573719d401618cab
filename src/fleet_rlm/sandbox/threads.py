"""The bridges between blocking and async code."""

import asyncio
import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_loop_lock = threading.Lock()


def shared_loop() -> asyncio.AbstractEventLoop:
    """The one background event loop on which the SDKs run. Nothing on it may block."""
    global _loop
    with _loop_lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="fleet-rlm-loop", daemon=True).start()
        return _loop


def _forget_loop() -> None:
    global _loop, _loop_lock
    _loop, _loop_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_loop)


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the shared loop and wait for it. Ctrl-C cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, shared_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def spawn(function: Callable[[], T]) -> Future[T]:
    """Call a function in this context on a thread of its own, so that calls never queue behind each other."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="fleet-rlm-call", daemon=True).start()
    return future


async def in_thread(function: Callable[[], T], *, on_cancel: Callable[[], object] | None = None) -> T:
    """Await a blocking function. Cancelling calls `on_cancel`, and then waits until the function has ended."""
    running = asyncio.wrap_future(spawn(function))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            if on_cancel:
                await asyncio.wrap_future(spawn(on_cancel))
        with contextlib.suppress(Exception):
            await asyncio.shield(running)
        raise
