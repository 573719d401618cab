"""Threads, cancelling, and the bridges between blocking and async code."""

import asyncio
import contextlib
import contextvars
import functools
import operator
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, ParamSpec, Self, TypeVar

from fleet_rlm.forks import in_forked_child

P = ParamSpec("P")
T = TypeVar("T")

_loops: dict[str, asyncio.AbstractEventLoop] = {}
_loop_lock = threading.Lock()


def shared_loop(name: str = "loop") -> asyncio.AbstractEventLoop:
    """The background event loop of this name. The SDKs run on the default one, where nothing may block."""
    with _loop_lock:
        if name not in _loops:
            _loops[name] = asyncio.new_event_loop()
            threading.Thread(target=_loops[name].run_forever, name=f"fleet-rlm-{name}", daemon=True).start()
        return _loops[name]


def _forget_loop() -> None:
    global _loops, _loop_lock
    _loops, _loop_lock = {}, threading.Lock()


in_forked_child(_forget_loop)


@contextlib.contextmanager
def assigned(variable: contextvars.ContextVar[T], value: T) -> Iterator[None]:
    """Give the variable this value in the block, and in the threads and tool calls that the block starts."""
    outer = variable.set(value)
    try:
        yield
    finally:
        variable.reset(outer)


class Cancelled(BaseException):
    """Unwinds work that was cancelled, as KeyboardInterrupt does for Ctrl-C. No `except Exception` swallows it."""


_was_cancelled = operator.attrgetter("_cancelled")


class CancelScope:
    """Work that can be cancelled: an awaited call, a run, a tool call, a batch. Cancelling a parent cancels it too.

    It stays cancelled, and `check` raises every time. A thread that is spawned in it also has one `cancellable` wait
    cut short. As in asyncio it is only one, so that the thread can clean up.
    """

    def __init__(self, *parents: "CancelScope") -> None:
        self._ancestors: set[CancelScope] = {scope for parent in parents for scope in parent._lineage()}
        self._cancelled = False
        self._wakes: list[Callable[[], object]] = []

    @property
    def cancelled(self) -> bool:
        """Whether it was cancelled, or any scope around it."""
        return self._cancelled or any(map(_was_cancelled, self._ancestors))

    def cancel(self) -> None:
        """Cancel it and all that is inside it, from any thread, without waiting for that to end."""
        self._cancelled = True
        for wake in self._wakes.copy():
            wake()

    def check(self) -> None:
        """Raise `Cancelled` if it was."""
        if self.cancelled:
            if _thread.scope and _thread.scope.cancelled:
                _thread.scope = None  # The thread knows now, so its clean-up may wait.
            raise Cancelled

    def child(self) -> "CancelScope":
        """A scope that is cancelled with this one. If that has happened already, it is for clean-up, and is free."""
        return CancelScope() if self.cancelled else CancelScope(self)

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Make this the scope around what the block starts. The block's own waits are not cut short."""
        return assigned(_current_scope, self)

    @contextlib.contextmanager
    def on_cancel(self, wake: Callable[[], object]) -> Iterator[None]:
        """Call `wake`, perhaps more than once, if it is cancelled before the block ends."""
        for scope in self._lineage():
            scope._wakes.append(wake)
        try:
            if self.cancelled:  # Read after `wake` is listed, so that no lock is needed.
                wake()
            yield
        finally:
            for scope in self._lineage():
                scope._wakes.remove(wake)

    def _lineage(self) -> tuple["CancelScope", ...]:
        return (self, *self._ancestors)


class _ThisThread(threading.local):
    scope: CancelScope | None = None
    """The one that it was spawned in, until it has been told of a cancel."""
    loop: asyncio.AbstractEventLoop | None = None


_thread = _ThisThread()
_current_scope: contextvars.ContextVar[CancelScope | None] = contextvars.ContextVar("cancel_scope", default=None)


def current_scope() -> CancelScope:
    """The innermost scope around this code. Outside any, one that nobody cancels."""
    return _current_scope.get() or CancelScope()


def awaiting_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop on which this thread, or the one that spawned it, is awaited."""
    return _thread.loop


@contextlib.contextmanager
def cancellable(wake: Callable[[], object]) -> Iterator[None]:
    """Wraps a wait. If this thread is cancelled, `wake` must end the wait, and `Cancelled` is raised."""
    if not (scope := _thread.scope):
        yield
        return
    with scope.on_cancel(wake):
        scope.check()
        try:
            yield
        finally:
            scope.check()


def wait_on(changed: threading.Condition, seconds: float | None = None) -> bool:
    """`changed.wait`, but cancellable."""

    def notify() -> None:
        with changed:
            changed.notify_all()

    with cancellable(lambda: spawn(notify)):  # Whoever cancels may be an event loop, which must not wait for a lock.
        return changed.wait(seconds)


def wait_for(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Run a coroutine on a shared loop and wait for it. Ctrl-C, or cancelling the async caller, cancels it."""
    future = asyncio.run_coroutine_threadsafe(coroutine, loop or shared_loop())
    try:
        with cancellable(future.cancel):
            return future.result()
    finally:
        future.cancel()


def spawn(function: Callable[[], T], scope: CancelScope | None = None) -> Future[T]:
    """Call a function in this context on a thread of its own, so that calls never queue behind each other.

    Only `scope` cancels it. With none it is background work, which goes on whatever becomes of its starter.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    loop = _thread.loop

    def run() -> None:
        _thread.scope, _thread.loop = scope, loop
        _current_scope.set(scope)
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
    scope, loop = current_scope().child(), asyncio.get_running_loop()

    def awaited() -> T:
        _thread.loop = loop
        return function()

    running = asyncio.wrap_future(spawn(function) if to_the_end else spawn(awaited, scope))
    try:
        await asyncio.wait([running])
    except asyncio.CancelledError:
        running.add_done_callback(lambda done: done.cancelled() or done.exception())
        scope.cancel()
        await asyncio.wait([running])
        made = None if to_the_end or running.exception() else running.result()
        if isinstance(made, contextlib.AbstractAsyncContextManager):
            await made.__aexit__(None, None, None)
        raise
    return running.result()


def async_twin(method: Callable[P, T], *, to_the_end: bool = False) -> Callable[P, Coroutine[Any, Any, T]]:
    """The async form of a blocking method, with its signature and docstring, and an `a` before its name."""

    @functools.wraps(method, assigned=("__module__", "__doc__"))
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await in_thread(lambda: method(*args, **kwargs), to_the_end=to_the_end)

    owner, dot, name = method.__qualname__.rpartition(".")
    twin.__name__, twin.__qualname__ = f"a{name}", f"{owner}{dot}a{name}"
    return twin


class Closing:
    """Gives a class `with` and `async with`. Both end in its `_on_exit`, which a cancel does not cut short."""

    def _on_exit(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._on_exit()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self._on_exit, to_the_end=True)


class Turns:
    """A lock whose waiters can be cancelled."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = False

    def __enter__(self) -> None:
        with self._changed:
            while self._taken:
                wait_on(self._changed)
            self._taken = True

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._taken = False
            self._changed.notify_all()
