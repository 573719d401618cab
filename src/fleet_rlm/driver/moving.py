"""Moving the variables from a copy that lacks a library's threads to a fresh worker.

The copy only watches, since pickling or loading any value may hang or crash. A child of it packs a file, and a fresh
worker unpacks that; each says which item it is at. If one gets stuck, that item is left out and both start again.
"""

from __future__ import annotations

import builtins
import io
import linecache
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from time import clock_gettime, monotonic
from typing import Any, NoReturn

from .checkpoint import listed
from .heap import of_types
from .helpers import text
from .mailbox import MOVING_SECONDS, moving_paths
from .pickling import Pickler, counterparts
from .runner import Runner

_ITEM_SECONDS = 30
_IDLE_SECONDS = 2  # Waiting for a lost thread takes no processor time.
_DONE = -1
_RUNNERS_STATE = ("_inputs", "_stubs", "_cell_count", "_futures")
_LEFT_BEHIND = ("__builtins__", "__warningregistry__")

_Item = tuple[str, Callable[..., object], tuple[Any, ...]]
"""What to call it if it is lost, and the call that puts it in place."""


def move(
    name: str, runner: Runner, own_builtins: dict[str, object], ask_for_worker: Callable[[], None], report: str
) -> bool:
    """In the copy. True once a fresh worker has taken over; it then has the report, with what could not come."""
    counterparts.update(runner=runner, host=runner._host)
    parcel, fifo = moving_paths(name)
    deadline = monotonic() + MOVING_SECONDS
    stuck: set[int] = set()
    try:
        _flush_files()
        items = _items(runner, own_builtins)
        os.mkfifo(fifo, 0o600)
        with open(fifo, "r+b", buffering=0) as progress:
            while 0 not in stuck and monotonic() < deadline:  # Nothing works without the first.
                if not os.fork():
                    _pack(parcel, progress, items, stuck, report)
                if (index := _watch(progress, deadline)) == _DONE:
                    ask_for_worker()
                    if (index := _watch(progress, deadline)) == _DONE:
                        return True
                stuck.add(index)
    except Exception:
        pass
    finally:
        for path in (parcel, fifo):
            with suppress(OSError):
                os.unlink(path)
    return False


def unpack(name: str, runner: Runner, take_over: Callable[[], None]) -> str:
    """In the fresh worker. Returns the report. If anything fails, the process ends."""
    counterparts.update(runner=runner, host=runner._host)
    parcel, fifo = moving_paths(name)
    try:
        with open(fifo, "r+b", buffering=0) as progress, open(parcel, "rb") as file:
            unpickler = pickle.Unpickler(file)
            while (index := unpickler.load()[0]) != _DONE:
                _say(progress, index)
                put_in_place, arguments = unpickler.load()
                put_in_place(*arguments)
            report: str = unpickler.load()
            take_over()
            _say(progress, _DONE)
            return report
    except BaseException:
        os._exit(1)


def _pack(parcel: str, progress: io.FileIO, items: list[_Item], stuck: set[int], report: str) -> NoReturn:
    try:
        _say(progress, 0)
        lost = []
        with open(parcel, "wb") as file:
            pickler = Pickler(file, vars(sys.modules["__main__"]).values())
            for index, (label, *call) in enumerate(items):
                _say(progress, index)
                if index in stuck or not pickler.try_dump([index], call):
                    if not index:
                        os._exit(1)
                    lost.append(label)
            _say(progress, 0)
            pickler.dump([_DONE])
            missing = f" Could not be carried over, and must be made again: {listed(lost, 200)}." if lost else ""
            pickler.dump(report + missing)
        _say(progress, _DONE)
    finally:
        os._exit(0)


def _say(progress: io.FileIO, index: int) -> None:
    progress.write(b"%d %d\n" % (os.getpid(), index))


def _watch(progress: io.FileIO, deadline: float) -> int:
    """Follow one process until it is done, or end it and return the item at which it died or got stuck."""
    pid = index = 0
    began = busy = monotonic()
    used = 0.0
    waiting = select.poll()
    waiting.register(progress, select.POLLIN)
    while (now := monotonic()) < min(began + _ITEM_SECONDS, busy + _IDLE_SECONDS, deadline):
        if waiting.poll(50):
            pid, index = map(int, progress.read(2**16).splitlines()[-1].split())
            began = busy = now
            if index == _DONE:
                return index
        elif not pid:
            busy = now
        else:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
            try:
                before, used = used, clock_gettime(~pid << 3 | 2)  # as from `clock_getcpuclockid`
            except OSError:
                if not waiting.poll(0):
                    return index
            else:
                busy = now if used != before else busy
    if pid:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return index


def _flush_files() -> None:
    """Open files stay behind, and would take with them what earlier cells wrote."""
    import gc

    for file in of_types([io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom], gc.get_objects()):
        with suppress(OSError, ValueError):
            file.flush()


def _items(runner: Runner, own_builtins: dict[str, object]) -> list[_Item]:
    sources = {name: entry for name, entry in linecache.cache.items() if name.startswith("<cell ")}
    state = {name: getattr(runner, name) for name in _RUNNERS_STATE}
    items: list[_Item] = [("", _settle, (runner, state, runner._host.fields, dict(os.environ), sys.path, sources))]
    with suppress(OSError):
        items.append(("the working folder", os.chdir, (os.getcwd(),)))
    items.append(("the buffers of add_buffer", setattr, (text, "_buffers", text._buffers)))
    if random := sys.modules.get("random"):
        items.append(("the state of random", methodcaller("setstate", random.getstate()), (random,)))
    if random := sys.modules.get("numpy.random"):
        items.append(("the state of numpy.random", methodcaller("set_state", random.get_state()), (random,)))
    for module, own in (builtins, own_builtins), (sys.modules["__main__"], {}):
        for name, value in vars(module).items():
            is_last_value = module is builtins and name == "_"
            if not (name in _LEFT_BEHIND or is_last_value or (name in own and own[name] is value)):
                items.append((f"{name} ({type(value).__name__})", setattr, (module, name, value)))
    return items


def _settle(runner: Runner, state: Any, fields: Any, environment: Any, path: Any, sources: Any) -> None:
    vars(runner).update(state)
    runner._host.fields = fields
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = path
    linecache.cache.update(sources)
