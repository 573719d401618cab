"""A worker's messages to and from the supervisor: lines of `<kind> <id> <body>`.

There is no reader thread, which would slow each exchange and be lost at each fork. Whichever thread waits does the
reading for all of them.
"""

from __future__ import annotations

import os
import select
import threading

from .folders import folder
from .protocol import Lines
from .transfer import discard

_REQUEST = "run"
MOVING_SECONDS = 120
"""The most time from `moving` to `settled`, in which the variables go to a fresh worker."""


def moving_paths(worker: str) -> tuple[str, str]:
    """The pickled variables, and the pipe that tells how far they have come."""
    return f"{folder('run')}/{worker}.parcel", f"{folder('run')}/{worker}.progress"


class Mailbox:
    def __init__(self) -> None:
        self.worker = ""
        self.take_over([])

    def take_over(self, descriptors: list[int]) -> None:
        """Start afresh in this process, on the pipes of `pipe_paths`. A fork's locks may be held for ever."""
        self.descriptors = descriptors
        self.pid = os.getpid()
        self.cell = self.stopped_cell = ""
        self._lines = Lines()
        self._arrived: dict[str, str | None] = {_REQUEST: None}
        self._writing = threading.Lock()
        self._state = threading.Lock()
        self._reading = False
        self._sleepers: list[threading.Lock] = []

    def send(self, kind: str, id: str, body: str = "") -> None:
        data = f"\n{kind} {id} {body}\n".encode()
        with self._writing:
            while data:
                data = data[os.write(self.descriptors[1], data) :]

    def notify(self, notice: str) -> None:
        """Add to the cell's stderr, wherever the cell has redirected its own."""
        os.write(self.descriptors[3], f"[{notice}]\n".encode(errors="backslashreplace"))

    def next_request(self) -> str:
        """Wait for the next cell, which becomes `cell`, and return its body."""
        self.cell, body = self._wait(_REQUEST).split(" ", 1)
        self._arrived[_REQUEST] = None
        return body

    def call(self, id: str, body: str) -> str:
        """Send a tool call and wait for its reply, which is empty if the cell is stopped first."""
        self._arrived[id] = None
        try:
            if self.cell and self.cell == self.stopped_cell:
                return ""
            self.send("call", id, body)
            return self._wait(id)
        finally:
            del self._arrived[id]

    def catch_up(self) -> None:
        """Read what has already arrived."""
        if not self._reading and select.select([self.descriptors[0]], [], [], 0)[0]:
            self._take_turn(_REQUEST)

    def is_idle(self) -> bool:
        self.catch_up()
        return self._arrived[_REQUEST] is None

    def _wait(self, key: str) -> str:
        while (body := self._arrived[key]) is None:
            self._take_turn(key)
        return body

    def _take_turn(self, key: str) -> None:
        """Read once, or sleep until the thread that is reading has done so."""
        with self._state:
            if self._arrived[key] is not None:
                return
            sleeper = threading.Lock() if self._reading else None
            self._reading = True
            if sleeper:
                sleeper.acquire()
                self._sleepers.append(sleeper)
        if sleeper:
            sleeper.acquire()
            return
        try:
            self._read()
        finally:
            with self._state:
                self._reading = False
                while self._sleepers:
                    self._sleepers.pop().release()

    def _read(self) -> None:
        data = os.read(self.descriptors[0], 65536)
        if not data:
            os._exit(0)
        for line in self._lines.feed(data):
            kind, id, body = line.decode().split(" ", 2)
            if kind == _REQUEST:
                self._arrived[_REQUEST] = f"{id} {body}"
            elif kind == "stop":
                self.stopped_cell = id
                for key, reply in list(self._arrived.items()):
                    if reply is None and key != _REQUEST:
                        self._arrived[key] = ""
            elif id in self._arrived:
                self._arrived[id] = body
            else:
                discard(body)  # A late reply: its caller was stopped or rolled back.
