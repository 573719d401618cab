"""The driver's first process. It keeps the connection to the host and runs no user code, so no cell can end it."""

from __future__ import annotations

import json
import os
import signal
import sys
from contextlib import suppress
from time import monotonic

from .checkpoint import open_descriptors
from .folders import STARTED_WITH, folder
from .libc import adopt_orphans
from .poller import Poller
from .protocol import Lines, Link, parse_frame
from .slot import Slot
from .startup import finish_start
from .transfer import discard
from .worker import Worker

_STDIN, _STDOUT = 0, 1


class Supervisor:
    def __init__(self) -> None:
        self._poller = Poller()
        self._lines = Lines()
        self._link = Link(b"-")
        self._epochs: set[bytes] = set()
        self._frames: list[bytes] = []
        self._slots: dict[bytes, Slot] = {}
        self._limits: dict[str, int] = {}
        self._adopts_orphans = adopt_orphans()

    def serve(self) -> None:
        exits, notify = os.pipe()
        os.set_blocking(notify, False)
        signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, lambda *_: None)  # A new worker has this until it installs its own.
        os.set_blocking(_STDOUT, False)
        self._poller.watch(exits, self._reap)
        self._poller.watch(_STDIN, self._on_input)
        while True:
            now = monotonic()
            wake_at = now + (3600 if self._adopts_orphans else 0.25)
            for slot in self._slots.values():
                if not self._adopts_orphans:
                    _check_alive(slot)
                if (due := slot.tick(now)) < wake_at:
                    wake_at = due
            if self._frames:
                self._poller.write(_STDOUT, b"".join(self._frames))
                self._frames.clear()
            self._poller.wait(wake_at - now)

    def _send(self, message: bytes) -> None:
        self._frames.append(self._link.send(message))

    def _on_input(self, data: bytes) -> None:
        if not data:
            for slot in self._slots.values():
                slot.close()
            os._exit(0)
        for line in self._lines.feed(data):
            if not (frame := parse_frame(line)):
                continue
            epoch, number, acknowledged, message = frame
            if epoch not in self._epochs:
                self._epochs.add(epoch)
                self._link = Link(epoch)
            if epoch == self._link.epoch:
                for accepted in self._link.accept(number, acknowledged, message):
                    self._on_message(*accepted.split(b" ", 3))
                if number == 0 and not self._poller.is_congested(_STDOUT):
                    self._frames.append(self._link.sync())

    def _on_message(self, kind: bytes, name: bytes, id: bytes, body: bytes) -> None:
        if kind == b"hello":
            self._limits = json.loads(body)
            self._send(b"ready - - " + json.dumps(_describe_sandbox()).encode())
        elif kind == b"remove":
            discard(body.decode())
        elif kind == b"open":
            try:
                self._open(name, json.loads(body))
            except OSError as error:
                print(f"A worker could not be started: {error}", file=sys.stderr)
        elif (slot := self._slots.get(name)) is None:
            if kind == b"run":
                reason = (
                    b'"The Python process could not be started: the sandbox may be out of memory, processes or disk."'
                )
                self._send(b"lost %b %b - %b" % (name, id, reason))
        elif kind == b"run":
            slot.run(id, body)
        elif kind == b"reply":
            slot.tell(kind, id, body)
        elif kind == b"stop":
            slot.stop(id, b"interrupt")
        elif kind == b"close":
            self._slots.pop(name).close()

    def _open(self, name: bytes, options: dict[str, bool]) -> None:
        def start_heir(heir: dict[str, bool]) -> None:
            with suppress(OSError):  # The copy that asked gives up waiting.
                if not os.fork():
                    self._become_worker(name.decode(), heir["checkpoints"], heir, group=slot.pid)

        slot = Slot(name, self._poller, self._send, start_heir, self._limits["output_bytes"])
        if not options["forked"]:  # A fork is started by the worker that it copies.
            try:
                slot.pid = os.fork() or self._become_worker(name.decode(), options["checkpoints"])
            except OSError:
                slot.close()
                raise
        self._slots[name] = slot

    def _become_worker(self, name: str, checkpoints: bool, heir: dict[str, bool] | None = None, group: int = 0) -> int:
        try:
            os.setpgid(0, group)  # Until it takes over, an heir ends with the copy that asked for it.
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
            os.closerange(3, max(open_descriptors()) + 1)
            Worker(self._limits, checkpoints).serve(name, heir)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(70)

    def _reap(self, _: bytes) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for slot in self._slots.values():
                    slot.on_exit(*ended)


def _check_alive(slot: Slot) -> None:
    """Where orphans are not adopted, no signal tells of the death of a worker that was once a standby."""
    try:
        if slot.pid:
            os.kill(slot.pid, 0)
    except ProcessLookupError:
        slot.on_exit(slot.pid, None)


def _describe_sandbox() -> dict[str, str]:
    versions: dict[str, str] = {}
    for place in filter(os.path.isdir, reversed(sys.path)):
        with suppress(OSError):
            records = [name for name in os.listdir(place) if name.endswith((".dist-info", ".egg-info"))]
            for record in [name for name in records if name.endswith(".dist-info")][:1]:
                with suppress(FileNotFoundError):  # Offline, a folder may be listed and yet not be readable.
                    os.close(os.open(f"{place}/{record}/METADATA", os.O_RDONLY))
            versions.update(record.rpartition(".")[0].partition("-")[::2] for record in records)
    packages, root = " ".join(versions), os.path.realpath(folder(""))
    return {"python": sys.version.split()[0], "dspy": versions.get("dspy", ""), "root": root, "packages": packages}


def main() -> None:
    STARTED_WITH.update(os.environ)
    finish_start()
    Supervisor().serve()
