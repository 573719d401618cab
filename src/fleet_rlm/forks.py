"""Living in a program that forks, as a pool of worker processes does, while our threads are at work."""

import concurrent.futures.thread  # noqa: F401  Its hook takes a lock, so it must be older than ours, which then runs first.
import contextlib
import functools
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

T = TypeVar("T")


class Inheritable(Protocol):
    def _leave_to_parent(self) -> None:
        """Called in a forked child, which has the parent's connections and held locks, but not its threads."""


_inheritables: "weakref.WeakValueDictionary[int, Inheritable]" = weakref.WeakValueDictionary()
_changed = threading.Condition()
_holds: set[object] = set()
_patience_seconds = 30


def tell_of_forks(inheritable: Inheritable) -> None:
    _inheritables[id(inheritable)] = inheritable


def finalize_here(owner: T, clean_up: Callable[[], object]) -> "weakref.finalize[[], T]":
    """A `weakref.finalize` that does nothing in a forked child, since the parent still needs what it would remove."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == pid and clean_up())


@contextlib.contextmanager
def hold_forks() -> Iterator[None]:
    """A fork waits for this block. Its child would keep an import's lock, or a new subprocess's pipes, for ever."""
    with _changed:
        _holds.add(hold := object())
    try:
        yield
    finally:
        with _changed:
            _holds.discard(hold)
            _changed.notify_all()


def at_worker_exit(function: Callable[..., object], *arguments: object) -> None:
    """A forked worker ends without running `atexit`."""
    if multiprocessing.parent_process():
        _finalize_once(function, arguments, os.getpid())


@functools.cache
def _finalize_once(function: Callable[..., object], arguments: tuple[object, ...], pid: int) -> None:
    multiprocessing.util.Finalize(None, function, arguments, exitpriority=0)


def _wait_for_holds() -> None:
    global _patience_seconds
    _changed.acquire()
    if not _changed.wait_for(lambda: not _holds, _patience_seconds):
        _patience_seconds = 1  # A service that hangs must not cost that much at every fork.


def _start_child() -> None:
    global _changed
    _changed = threading.Condition()
    _holds.clear()
    for inheritable in list(_inheritables.values()):
        inheritable._leave_to_parent()


os.register_at_fork(before=_wait_for_holds, after_in_parent=lambda: _changed.release(), after_in_child=_start_child)
