"""The bridges between blocking and async code."""

import asyncio
import contextlib
import contextvars
import functools
import os
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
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


class Cancelled(BaseException):
    """Unwinds a blocking call whose thread was cancelled, as KeyboardInterrupt does for Ctrl-C."""


class Cancellation:
    """Lets whoever started a thread cancel it. As in asyncio, that is delivered once, to one wait."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.loop = loop
        """Where the thread is awaited, if it is."""
        self._lock = threading.Lock()
        self._pending = False
        self._wake: Callable[[], object] | None = None

    def cancel(self) -> None:
        with self._lock:
            self._pending = True
            if self._wake:
                self._wake()

    @contextlib.contextmanager
    def waiting(self, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._wake = wake
            if self._pending:
                wake()
        try:
            yield
        finally:
            with self._lock:
                self._wake = None
                cancelled, self._pending = self._pending, False
            if cancelled:
                raise Cancelled


_thread = threading.local()


def cancellation() -> Cancellation | None:
    return getattr(_thread, "cancellation", None)


def cancellable(wake: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """Wraps a wait. If this thread is cancelled, `wake` must end the wait, and `Cancelled` is raised."""
    return current.waiting(wake) if (current := cancellation()) else contextlib.nullcontext()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the shared loop and wait for it. Ctrl-C, or cancelling the async caller, cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, shared_loop())
    try:
        with cancellable(future.cancel):
            return future.result()
    finally:
        future.cancel()


def spawn(function: Callable[[], T], cancelled_by: Cancellation | None = None) -> Future[T]:
    """Call a function in this context on a thread of its own, so that calls never queue behind each other."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        _thread.cancellation = cancelled_by
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="fleet-rlm-call", daemon=True).start()
    return future


async def in_thread(function: Callable[[], T], *, to_the_end: bool = False) -> T:
    """Await a blocking function. Cancelling stops it, unless `to_the_end`, and waits until it has cleaned up.

    If it succeeds all the same and returns a context manager, such as a sandbox, that is closed: nobody will get it.
    """
    caller = Cancellation(asyncio.get_running_loop())
    running = asyncio.wrap_future(spawn(function, None if to_the_end else caller))
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        running.add_done_callback(lambda done: done.cancelled() or done.exception())
        caller.cancel()
        await asyncio.wait([running])
        made = None if to_the_end or running.exception() else running.result()
        if isinstance(made, contextlib.AbstractAsyncContextManager):
            await made.__aexit__(None, None, None)
        raise
    return running.result()


def async_twin(method: Callable[P, T], *, to_the_end: bool = False) -> Callable[P, Coroutine[Any, Any, T]]:
    @functools.wraps(method, assigned=("__module__", "__doc__"))
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(lambda: method(*args, **kwargs), to_the_end=to_the_end)

    owner, dot, name = method.__qualname__.rpartition(".")
    twin.__name__, twin.__qualname__ = f"a{name}", f"{owner}{dot}a{name}"
    return twin


class Turns:
    """A lock whose waiters can be cancelled."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = False

    def __enter__(self) -> None:
        cancelled = False

        def wake() -> None:
            nonlocal cancelled
            with self._changed:
                cancelled = True
                self._changed.notify_all()

        while True:
            with self._changed:
                if not self._taken:
                    self._taken = True
                    return
            with cancellable(wake), self._changed:
                self._changed.wait_for(lambda: cancelled or not self._taken)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._taken = False
            self._changed.notify_all()
