"""Copies of a worker made by `fork`, and what must be put right before one takes over.

A fork shares file offsets, keeps pipes and sockets open, reseeds `random`, and lacks the original's threads, children,
locks and timers. Left alone, each of those is a hang or a silently wrong result later.
"""

from __future__ import annotations

import io
import os
import select
import signal
import stat
import sys
import threading
import time
from contextlib import suppress

from .heap import instances, of_types
from .native_threads import libraries_that_need_threads
from .open_file import OpenFile
from .recovery import Recovery, disable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

_KILLED = -9
_SURVEY_SECONDS = 5  # A cell's `register_at_fork` hook may hang the copy.
_FILE_CLOCK_TICK_SECONDS = 0.01
_TIMERS = {
    "signal.alarm": signal.ITIMER_REAL,
    "ITIMER_VIRTUAL": signal.ITIMER_VIRTUAL,
    "ITIMER_PROF": signal.ITIMER_PROF,
}

_appenders: dict[tuple[int, int, int], list[Callable[[], Any]]] = {}


def open_descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")]


class Checkpoint:
    """What the process looks like just before a fork."""

    def __init__(self, own_descriptors: Collection[int]) -> None:
        self._files: list[OpenFile] = []
        self._streams: dict[int, os.stat_result] = {}
        for descriptor in open_descriptors():
            if descriptor > 2 and descriptor not in own_descriptors:
                with suppress(OSError):
                    self._note(descriptor)
        _flush_appenders([file for file in self._files if file.appends])
        self._threads = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        self.broken_libraries = libraries_that_need_threads()
        self._timers = [name for name, timer in _TIMERS.items() if signal.getitimer(timer)[0]]
        getstate = getattr(sys.modules.get("random"), "getstate", None)
        self._random = getstate and getstate()
        self._made_ns = time.time_ns()
        if "dbm.dumb" in sys.modules:  # Only the time of its file shows a later write.
            time.sleep(_FILE_CLOCK_TICK_SECONDS)

    def _note(self, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            self._streams[descriptor] = status
        elif stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            self._files.append(OpenFile(descriptor))

    def fork(self) -> int:
        """As `os.fork`. With files open, the original waits until the copy has seen their locks."""
        original = os.getpid()
        pipe: tuple[int, ...] = os.pipe() if self._files else ()
        try:
            pid = os.fork()
            if not pid:
                try:
                    self._let_go(original)
                except BaseException:
                    os._exit(1)  # Or it would go on as a second original.
            elif pipe:
                os.close(pipe[1])
                pipe = pipe[:1]
                closed = select.poll()
                closed.register(pipe[0], select.POLLIN)
                closed.poll(_SURVEY_SECONDS * 1000)
            return pid
        finally:
            for end in pipe:
                os.close(end)

    def _let_go(self, original: int) -> None:
        """Stop sharing descriptors, so that closing one in the original really closes it."""
        # Libraries close some of their own in every fork, as matplotlib does its fonts.
        self._streams = {number: was for number, was in self._streams.items() if _is_still(number, was)}
        self._files = [file for file in self._files if _is_still(file.descriptor, file.status)]
        if self._streams:
            disable(self._streams)
        for file in self._files:
            file.survey(original)
            file.let_go()

    def may_share(self, file: Any) -> bool:
        """In the original: whether the copy may still share this file object or descriptor."""
        descriptor = file.fileno() if hasattr(file, "fileno") else file
        return any(f.descriptor == descriptor and f.writes and _is_still(descriptor, f.status) for f in self._files)

    def stop_sharing(self) -> None:
        for file in self._files:
            file.stop_sharing()

    def restore(self, *, forked: bool) -> str:
        """In the copy, before it runs code. Returns sentences about what could not be carried over."""
        children = _give_up_children()
        # What an earlier cell's child wrote is not the failed cell's to take back.
        recovery = Recovery(forked=forked, may_rewind=not children, threads_lost=bool(self._threads))
        files = recovery.run(self._files, self._made_ns)
        if self._random:
            sys.modules["random"].setstate(self._random)
        if self._threads:
            _mend_pools()
        if self._streams:
            for loop in instances("asyncio.base_events", "BaseEventLoop"):
                loop._closed = True  # Its sockets are gone, so nothing could wake it.
        losses = {
            "Threads lost, with their unfinished work": self._threads,
            "Child processes lost (they now report exit code -9)": children,
            "Timers stopped": self._timers,
            "Closed, and will fail when used": ["pipes, sockets and event loops"] if self._streams else [],
            "Shared memory, which stays as it is": _shared_memory(),
            **files,
        }
        return " ".join(f"{what}: {listed(names)}." for what, names in losses.items() if names)


def listed(names: list[str], most: int = 20) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _is_still(descriptor: int, before: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(descriptor), before)
    return False


def _shared_memory() -> list[str]:
    values = instances("multiprocessing.heap", "BufferWrapper") and ["multiprocessing values and arrays"]
    maps = [item for item in instances("mmap", "mmap") if "ACCESS_READ" not in repr(item) and not item.closed]
    return values or [f"an mmap of {len(item):,} bytes" for item in maps if "ACCESS_COPY" not in repr(item)]


def _flush_appenders(files: list[OpenFile]) -> None:
    """Or both processes would append what is in a buffer. The heap is searched only for files that are new."""
    keys = {file.descriptor: (file.descriptor, file.status.st_dev, file.status.st_ino) for file in files}
    for key in _appenders.keys() - keys.values():
        del _appenders[key]
    if new := {number: key for number, key in keys.items() if key not in _appenders or not _flush(_appenders[key])}:
        for number, writers in _find_writers(new).items():
            _appenders[new[number]] = writers
            _flush(writers)
    for file in files:
        with suppress(OSError):
            file.mark()


def _flush(writers: list[Callable[[], Any]]) -> bool:
    """False if one is gone or closed: its descriptor is then another's."""
    intact = True
    for reference in writers:
        try:
            with suppress(OSError):
                reference().flush()
        except (AttributeError, ValueError):
            intact = False
    return intact


def _find_writers(descriptors: Collection[int]) -> dict[int, list[Callable[[], Any]]]:
    import gc
    import weakref

    found: dict[int, list[Callable[[], Any]]] = {descriptor: [] for descriptor in descriptors}
    for generation in range(3):  # A file that was just opened is among the few young objects.
        for writer in of_types([io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom], gc.get_objects(generation)):
            with suppress(OSError, ValueError, KeyError, AttributeError):
                found[writer.fileno()].append(weakref.ref(writer))
        if all(found.values()):
            break
    return found


def _give_up_children() -> list[str]:
    """Waiting for a process that is no longer our child would report success."""
    lost = []
    for child in instances("subprocess", "Popen") + instances("multiprocessing.popen_fork", "Popen"):
        if getattr(child, "returncode", 0) is None:
            child.returncode = _KILLED
            lost.append(str(getattr(child, "args", f"process {child.pid}"))[:80])
    return lost


def _mend_pools() -> None:
    """Pools would wait for ever on threads that are gone. Thread pools start new ones; the others refuse work."""
    for pool in instances("concurrent.futures.thread", "ThreadPoolExecutor"):
        pool._threads.clear()
        pool._idle_semaphore = threading.Semaphore(0)
        pool._work_queue = type(pool._work_queue)()
    for pool in instances("concurrent.futures.process", "ProcessPoolExecutor"):
        pool._broken = "This pool's processes were lost. Make a new pool."
        pool._executor_manager_thread = pool._executor_manager_thread_wakeup = None
    for pool in instances("multiprocessing.pool", "Pool"):
        pool._state = "TERMINATE"
    lost = RuntimeError("The thread that was working on this was lost.")
    for result in instances("multiprocessing.pool", "ApplyResult"):
        if not result.ready():
            result._success, result._value = False, lost
            result._event.set()
    for future in instances("concurrent.futures._base", "Future"):
        future._condition, future._done_callbacks = threading.Condition(), []
        if not future.done():
            future.set_exception(lost)
