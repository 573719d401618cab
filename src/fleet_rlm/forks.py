"""Living in a program that forks, as a pool of worker processes does, while our threads are at work."""

import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Inheritable(Protocol):
    """An object that a forked child cannot use as it finds it."""

    def _leave_to_parent(self) -> None:
        """Called in a forked child, which has the parent's connections and held locks, but not its threads."""


_inheritables: "weakref.WeakValueDictionary[int, Inheritable]" = weakref.WeakValueDictionary()
_starting = threading.RLock()


def tell_of_forks(inheritable: Inheritable) -> None:
    """Have each forked child call the object's `_leave_to_parent`."""
    _inheritables[id(inheritable)] = inheritable


def in_forked_child(function: Callable[[], object]) -> None:
    """Have each forked child call the function. Windows has no fork."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def finalize_here(owner: T, clean_up: Callable[[], object]) -> "weakref.finalize[[], T]":
    """A `weakref.finalize` that does nothing in a forked child, since the parent still needs what it would remove."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: os.getpid() == pid and clean_up())


def hold_forks() -> contextlib.AbstractContextManager[object]:
    """Wraps the start of a subprocess, and nothing longer. A fork waits, as its child would keep the new pipes open."""
    return _starting


def at_worker_exit(function: Callable[..., object], *arguments: object) -> None:
    """Call the function when this worker process ends, which it does without running `atexit`."""
    if multiprocessing.parent_process():
        _finalize_once(function, arguments, os.getpid())


@functools.cache
def _finalize_once(function: Callable[..., object], arguments: tuple[object, ...], pid: int) -> None:
    multiprocessing.util.Finalize(None, function, arguments, exitpriority=0)


def _start_child() -> None:
    global _starting
    _starting = threading.RLock()
    for inheritable in list(_inheritables.values()):
        inheritable._leave_to_parent()


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _starting.acquire(), after_in_parent=lambda: _starting.release(), after_in_child=_start_child
    )
