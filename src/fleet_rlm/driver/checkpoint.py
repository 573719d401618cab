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
        self._streams: list[int] = []
        for descriptor in open_descriptors():
            if descriptor > 2 and descriptor not in own_descriptors:
                with suppress(OSError):
                    self._note(descriptor)
        self._threads = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        getstate = getattr(sys.modules.get("random"), "getstate", None)
        self._random = getstate and getstate()

    def _note(self, descriptor: int) -> None:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            self._streams.append(descriptor)
        elif stat.S_ISREG(mode):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
                _flush_writer(descriptor)  # Or both processes would append what is in its buffer.
            self._files[descriptor] = (os.lseek(descriptor, 0, os.SEEK_CUR), os.fstat(descriptor))

    def let_go(self) -> None:
        """In the copy, at once: stop sharing descriptors, so that closing one in the original really closes it."""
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
        losses: dict[str, list[Any]] = {
            "Threads lost, with their unfinished work": self._threads,
            "Child processes lost (they now report exit code -9)": _give_up_children(),
            "Pipes and sockets closed (descriptors)": self._streams,
            "Open files that have changed on disk": changed,
        }
        return " ".join(f"{what}: {', '.join(map(str, names[:20]))}." for what, names in losses.items() if names)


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
        future._condition = threading.Condition()
        if not future.done():
            future.set_exception(lost)
