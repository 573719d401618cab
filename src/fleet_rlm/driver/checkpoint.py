"""Copies of a worker made by `fork`, and what must be put right before one takes over.

A fork shares file offsets, keeps pipes and sockets open, reseeds `random`, and has neither the original's threads nor
its children. Left alone, each of those is a hang or a silently wrong result later.
"""

from __future__ import annotations

import fcntl
import os
import stat
import sys
import threading
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection
    from typing import Any

_KILLED = -9


def open_descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")]


class Checkpoint:
    """What the process looks like just before a fork."""

    def __init__(self, own_descriptors: Collection[int]) -> None:
        self._files: dict[int, tuple[int, os.stat_result]] = {}
        self._streams: dict[int, os.stat_result] = {}
        for descriptor in open_descriptors():
            if descriptor > 2 and descriptor not in own_descriptors:
                with suppress(OSError):
                    self._note(descriptor)
        self._threads = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        getstate = getattr(sys.modules.get("random"), "getstate", None)
        self._random = getstate and getstate()

    def _note(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            self._streams[descriptor] = status
        elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
                _flush_writer(descriptor)  # Or both processes would append what is in its buffer.
            self._files[descriptor] = (os.lseek(descriptor, 0, os.SEEK_CUR), os.fstat(descriptor))

    def let_go(self) -> None:
        """In the copy, at once: stop sharing descriptors, so that closing one in the original really closes it."""
        # Libraries close some of their own in every fork, as matplotlib does its fonts.
        self._streams = {number: was for number, was in self._streams.items() if _is_still(number, was)}
        self._files = {number: was for number, was in self._files.items() if _is_still(number, was[1])}
        unusable = os.open("/", getattr(os, "O_PATH", os.O_RDONLY))
        for descriptor in self._streams:
            os.dup2(unusable, descriptor, inheritable=False)
        os.close(unusable)
        for descriptor in self._files:
            with suppress(OSError):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                private = os.open(f"/proc/self/fd/{descriptor}", flags)
                os.dup2(private, descriptor, inheritable=False)
                os.close(private)

    def restore(self) -> str:
        """In the copy, before it runs code. Returns sentences about what could not be carried over."""
        changed = []
        for descriptor, (offset, before) in self._files.items():
            os.lseek(descriptor, offset, os.SEEK_SET)
            now = os.fstat(descriptor)
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                changed.append(_file_name(descriptor))
        if self._random:
            sys.modules["random"].setstate(self._random)
        if self._threads:
            _mend_pools()
        if self._streams:
            for loop in _instances("asyncio.base_events", "BaseEventLoop"):
                loop._closed = True  # Its sockets are gone, so nothing could wake it.
        losses: dict[str, list[Any]] = {
            "Threads lost, with their unfinished work": self._threads,
            "Child processes lost (they now report exit code -9)": _give_up_children(),
            "Closed, and will fail when used": ["pipes, sockets and event loops"] if self._streams else [],
            "Shared memory, which stays as it is": _shared_memory(),
            "Open files that have changed on disk": changed,
        }
        return " ".join(f"{what}: {', '.join(map(str, names[:20]))}." for what, names in losses.items() if names)


def _is_still(descriptor: int, before: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), before)
    return False


def _shared_memory() -> list[str]:
    values = _instances("multiprocessing.heap", "BufferWrapper") and ["multiprocessing values and arrays"]
    maps = [item for item in _instances("mmap", "mmap") if "ACCESS_READ" not in repr(item) and not item.closed]
    return values or [f"an mmap of {len(item):,} bytes" for item in maps if "ACCESS_COPY" not in repr(item)]


def _instances(module: str, name: str) -> list[Any]:
    import gc

    base = getattr(sys.modules.get(module), name, None)
    if base is None:
        return []
    classes = [base]
    for known in classes:
        classes += known.__subclasses__()
    return [item for item in gc.get_referrers(*classes) if type(item) in classes]


def _flush_writer(descriptor: int) -> None:
    import gc
    import io

    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):
                if item.fileno() == descriptor:
                    item.flush()


def _file_name(descriptor: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return f"descriptor {descriptor}"


def _give_up_children() -> list[str]:
    """Waiting for a process that is no longer our child would report success."""
    lost = []
    for child in _instances("subprocess", "Popen") + _instances("multiprocessing.popen_fork", "Popen"):
        if getattr(child, "returncode", 0) is None:
            child.returncode = _KILLED
            lost.append(str(getattr(child, "args", f"process {child.pid}"))[:80])
    return lost


def _mend_pools() -> None:
    """Pools would wait for ever on threads that are gone. Thread pools start new ones; the others refuse work."""
    for pool in _instances("concurrent.futures.thread", "ThreadPoolExecutor"):
        pool._threads.clear()
        pool._idle_semaphore = threading.Semaphore(0)
        pool._work_queue = type(pool._work_queue)()
    for pool in _instances("concurrent.futures.process", "ProcessPoolExecutor"):
        pool._broken = "This pool's processes were lost. Make a new pool."
        pool._executor_manager_thread = pool._executor_manager_thread_wakeup = None
    for pool in _instances("multiprocessing.pool", "Pool"):
        pool._state = "TERMINATE"
    lost = RuntimeError("The thread that was working on this was lost.")
    for result in _instances("multiprocessing.pool", "ApplyResult"):
        if not result.ready():
            result._success, result._value = False, lost
            result._event.set()
    for future in _instances("concurrent.futures._base", "Future"):
        future._condition, future._done_callbacks = threading.Condition(), []
        if not future.done():
            future.set_exception(lost)
