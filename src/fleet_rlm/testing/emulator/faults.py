"""What a test can make go wrong."""

import asyncio
import contextlib
import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_rlm.testing.emulator.cloud import Cloud

_LOSE_REPLY = web.RequestKey("lose_reply", bool)

Fault = Callable[[web.Request, Handler], Awaitable[web.StreamResponse]]


@dataclass(eq=False)
class _Rule:
    pattern: re.Pattern[str]
    times: float
    fault: Fault


@dataclass(eq=False)
class Stream:
    """An open stream of events."""

    request: web.Request
    response: web.StreamResponse
    silent: bool = False

    async def send(self, events: Callable[[], bytes]) -> None:
        """Send what `events` gives. A silenced stream never asks it, so those events stay undelivered."""
        if self.silent:
            await asyncio.Event().wait()  # Cancelled when the client leaves.
        await self.response.write(events())


class Faults:
    """Call these from any thread; each has taken effect when it returns.

    A `pattern` is searched for in `"METHOD /path"`. A request meets the oldest fault that matches it, and each fault
    fires `times` times, or for ever if that is `None`.
    """

    def __init__(self, cloud: Cloud, on_loop: Callable[[Callable[[], object]], object]) -> None:
        self.fired = 0
        """How many faults have met a request, a stream or a log."""
        self._cloud = cloud
        self._on_loop = on_loop
        self._rules: list[_Rule] = []
        self._streams: set[Stream] = set()

    def fail(self, pattern: str, status: int, times: int | None = 1, retry_after: int | None = None) -> None:
        """Answer with an error, without acting."""
        known = HTTPStatus(status)
        body: dict[str, object] = {"code": known.name, "message": known.phrase, "source": "DAYTONA_API"}
        headers = {}
        if retry_after is not None:
            body["retry_after_seconds"], headers["Retry-After"] = retry_after, str(retry_after)

        async def fault(request: web.Request, handler: Handler) -> web.StreamResponse:
            return web.json_response(body, status=status, headers=headers)

        self._add(pattern, times, fault)

    def drop_request(self, pattern: str, times: int | None = 1) -> None:
        """Cut the connection, without acting."""

        async def fault(request: web.Request, handler: Handler) -> web.StreamResponse:
            cut(request)
            return web.Response()

        self._add(pattern, times, fault)

    def lose_reply(self, pattern: str, times: int | None = 1) -> None:
        """Act, then cut the connection."""

        async def fault(request: web.Request, handler: Handler) -> web.StreamResponse:
            request[_LOSE_REPLY] = True
            return await handler(request)

        self._add(pattern, times, fault)

    def delay(self, pattern: str, seconds: float, times: int | None = 1) -> None:
        """Wait, then act, even if the client has given up."""

        async def fault(request: web.Request, handler: Handler) -> web.StreamResponse:
            await asyncio.sleep(seconds)
            return await handler(request)

        self._add(pattern, times, fault)

    def hang(self, pattern: str, times: int | None = 1) -> None:
        """Neither act nor answer."""

        async def fault(request: web.Request, handler: Handler) -> web.StreamResponse:
            while request.transport:  # noqa: ASYNC110 - a write is not cancelled when its client leaves
                await asyncio.sleep(1)
            return web.Response()

        self._add(pattern, times, fault)

    def cut_streams(self) -> None:
        """Cut every open stream."""

        def cut_all() -> None:
            self.fired += bool(self._streams)
            while self._streams:
                cut(self._streams.pop().request)

        self._on_loop(cut_all)

    def silence_streams(self) -> None:
        """Streams that are open now stay open, and never say another word."""

        def silence() -> None:
            self.fired += any(not stream.silent for stream in self._streams)
            for stream in self._streams:
                stream.silent = True

        self._on_loop(silence)

    def evict_logs(self) -> None:
        """Empty every log. One whose reader is up to date loses its next frame too, so each reader meets a gap."""

        def evict() -> None:
            lost = [process.log.evict() for sandbox in self._cloud.running for process in sandbox.processes.values()]
            self.fired += any(lost)

        self._on_loop(evict)

    def split_output(self, n_bytes: int) -> None:
        """Log new output in frames of at most this size."""
        if n_bytes < 1:
            raise ValueError("n_bytes must be at least 1")
        self._cloud.frame_bytes = n_bytes

    def clear(self) -> None:
        """Forget the faults that have yet to fire, and stop splitting output."""
        self._cloud.frame_bytes = None
        self._on_loop(self._rules.clear)

    async def apply(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """For the server: answer a request through the first fault that it meets."""
        for rule in self._rules:
            if rule.times != 0 and rule.pattern.search(f"{request.method} {request.path}"):
                self.fired += 1
                rule.times -= 1
                return await rule.fault(request, handler)
        return await handler(request)

    async def before_reply(self, request: web.Request, response: web.StreamResponse) -> None:
        """For the server: cut the connection if this reply is to be lost."""
        if request.get(_LOSE_REPLY):
            cut(request)

    @contextlib.asynccontextmanager
    async def stream(self, request: web.Request, response: web.StreamResponse) -> AsyncIterator[Stream]:
        """Begin a reply that can be cut or silenced."""
        stream = Stream(request, response)
        self._streams.add(stream)
        try:
            await response.prepare(request)
            yield stream
        finally:
            self._streams.discard(stream)

    def _add(self, pattern: str, times: int | None, fault: Fault) -> None:
        rule = _Rule(re.compile(pattern), math.inf if times is None else times, fault)
        self._on_loop(lambda: self._rules.append(rule))


def cut(request: web.Request) -> None:
    """Drop the request's connection at once."""
    if request.transport:
        request.transport.abort()
