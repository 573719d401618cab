"""The driver's stdin and stdout, carried over requests that can fail."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from fleet_rlm.errors import SandboxLost
from fleet_rlm.providers.bootstrap import ALIVE
from fleet_rlm.providers.daytona.machine import Exit, Gap, Machine, Output
from fleet_rlm.providers.daytona.retries import Patience, Unavailable
from fleet_rlm.providers.shipping import unusable_python
from fleet_rlm.sandbox.provider import Receiver

WRITE_BYTES = 256 * 1024
_WRITES_IN_FLIGHT = 2
"""One that hangs holds up no other. With more, a slow server would draw a new connection from every heartbeat."""
_GATHER_SECONDS = 0.015
"""How long the last free connection is kept for more lines."""
_TAIL_BYTES = 4000
_HEALTHY_STREAM_SECONDS = 1


class Writer:
    """Writes a line at once, unless a write is under way: then the lines of a short while share a request."""

    def __init__(
        self, machine: Machine[Any], patience: Patience, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        self.failure: Unavailable | None = None
        """Why the latest write failed, if it did."""
        self.under_way: set[asyncio.Task[Any] | None] = set()
        self._machine = machine
        self._patience = patience
        self._spawn = spawn
        self._waiting: dict[bytes, None] = {}  # an ordered set, so that asking for repeats cannot grow it
        self._planned: asyncio.TimerHandle | None = None

    def add(self, lines: bytes) -> None:
        """Queue whole lines. One that is already waiting is not queued twice."""
        self._waiting.update(dict.fromkeys(lines.splitlines(keepends=True)))
        self._plan_write()

    async def write(self, lines: bytes) -> None:
        """Write now, and try again through an outage."""

        async def attempt() -> None:
            try:
                await self._machine.write(b"\n" + lines)  # the newline ends what a write cut short left behind
            except Unavailable as error:
                self.failure = error
                raise
            self.failure = None

        await self._patience.retry(attempt)

    def _plan_write(self) -> None:
        if self._waiting and not self._planned and len(self.under_way) < _WRITES_IN_FLIGHT:
            wait = _GATHER_SECONDS if self.under_way else 0
            self._planned = asyncio.get_running_loop().call_later(wait, lambda: self._spawn(self._drain()))

    async def _drain(self) -> None:
        self.under_way.add(task := asyncio.current_task())
        while batch := self._next_batch():
            if self._planned:  # its lines are in this batch, and later ones must not wait for it
                self._planned.cancel()
                self._planned = None
            self._plan_write()
            await self.write(batch)
        self.under_way.remove(task)

    def _next_batch(self) -> bytes:
        batch = bytearray()
        for line in list(self._waiting):
            if batch and len(batch) + len(line) > WRITE_BYTES:
                break
            batch += line
            del self._waiting[line]
        return bytes(batch)


class Reader:
    """Follows the output, and hands it to the receiver from the bootstrap's sign of life on."""

    def __init__(self, machine: Machine[Any], patience: Patience, receiver: Receiver) -> None:
        self.alive = asyncio.Event()
        self.failure: Unavailable | None = None
        """Why the latest stream failed, if it did."""
        self._machine = machine
        self._patience = patience
        self._receiver = receiver
        self._stream_limit: asyncio.Timeout | None = None
        self._preamble = b""
        self._stderr = b""

    @property
    def last_words(self) -> str:
        """The end of what the process printed outside the protocol, to append to a message."""
        text = (self._preamble + self._stderr).decode(errors="replace").strip()
        return f":\n{text}" if text else "."

    async def follow(self) -> NoReturn:
        """Read for as long as the driver lives, through any number of streams."""
        while True:
            await self._patience.retry(self._read_stream, limited=False)

    def reopen(self) -> None:
        """Give up the current stream, so that `follow` opens another."""
        if self._stream_limit and not self._stream_limit.expired():
            self._stream_limit.reschedule(0)

    async def _read_stream(self) -> None:
        """Return when a stream that worked has ended, so that the next failure counts as the start of an outage."""
        opened, heard = time.monotonic(), False
        try:
            async with asyncio.timeout(None) as self._stream_limit, contextlib.aclosing(self._machine.read()) as events:
                async for event in events:
                    heard = True
                    self._handle(event)
        except TimeoutError:
            pass
        except Unavailable as error:
            # Proxies cut idle streams, so one that lasted a while has worked too.
            lasted = time.monotonic() - opened > _HEALTHY_STREAM_SECONDS
            if not (error.failure == "cut" and (heard or lasted)):
                self.failure = error
                raise
        finally:
            self._stream_limit = None
        self.failure = None

    def _handle(self, event: Output | Gap | Exit) -> None:
        match event:
            case Output(data, is_stderr=True):
                self._stderr = (self._stderr + data)[-_TAIL_BYTES:]
            case Output(data) if self.alive.is_set():
                self._receiver.feed(data)
            case Output(data):
                before, found, after = (self._preamble + data).partition(ALIVE)
                self._preamble = b"" if found else before[-_TAIL_BYTES:]
                if found:
                    self.alive.set()
                if after:
                    self._receiver.feed(after)
            case Gap() if self.alive.is_set():
                self._receiver.feed(b"\n")  # or the torn line would spoil the first one that is sent again
                self._receiver.resync()
            case Gap():
                self.alive.set()  # the sign of life may be what was lost; the handshake will tell
            case Exit(status) if self.alive.is_set():
                raise SandboxLost(f"The sandbox is gone: its driver {status}{self.last_words}")
            case Exit(status):
                raise unusable_python(f"it {status}{self.last_words}")
