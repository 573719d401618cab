"""The driver as a command in a session of the sandbox's daemon: the one channel that loses nothing when it is cut."""

import asyncio
import contextlib
import re
import secrets
import shlex
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

import aiohttp
from daytona_toolbox_api_client_async import (
    CreateSessionRequest,
    ProcessApi,
    SessionExecuteRequest,
    SessionSendInputRequest,
)

from fleet_rlm.driver.protocol import Lines
from fleet_rlm.providers.daytona.machine import Exit, Output
from fleet_rlm.providers.daytona.retries import Unavailable
from fleet_rlm.providers.daytona.v0 import replies
from fleet_rlm.providers.daytona.v0.client import Client
from fleet_rlm.providers.daytona.v0.translation import ignoring, translated

_STDOUT, _STDERR = b"\1\1\1", b"\2\2\2"
# The daemon reports an exit a second late, and never if a child still holds stdout. So the shell reports it.
_REPORT_EXIT = r"printf '\nfleet-rlm-exit %s\n' $? >&2"
_EXIT = re.compile(rb"fleet-rlm-exit (\d{1,3})")
_ATOMIC_WRITE_BYTES = 4096
_SMALL_WRITES_AT_ONCE = 32
_FIRST_OUTPUT_SECONDS = 0.5
_REPLAYS_WITHOUT_NEWS = 3


class SessionCommand:
    """Does for `V0Machine` what concerns the process."""

    def __init__(self, client: Client, toolbox_url: str, session_id: str = "", command_id: str = "") -> None:
        self.session_id = session_id
        self.command_id = command_id
        self._client = client
        self._toolbox_url = toolbox_url
        self._api = ProcessApi(client.at(toolbox_url))
        self._lines = Lines()
        self._bytes_read = 0
        self._replays_left = _REPLAYS_WITHOUT_NEWS
        self._has_spoken = asyncio.Event()
        self._queue = asyncio.Lock()
        self._lanes = asyncio.Semaphore(_SMALL_WRITES_AT_ONCE)

    async def start(self, argv: list[str], env: dict[str, str]) -> None:
        """Each try has its own session, or it could queue behind an earlier try's command, which waits idle."""
        session_id = f"fleet-rlm-{secrets.token_hex(4)}"
        session = CreateSessionRequest(session_id=session_id)
        await self._client.send(self._api.create_session_without_preload_content(session))
        assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
        command = SessionExecuteRequest(
            command=f"{assignments} {shlex.join(argv)}; {_REPORT_EXIT}", run_async=True, suppress_input_echo=True
        )
        request = self._api.session_execute_command_without_preload_content(session_id, command)
        self.session_id, self.command_id = session_id, (await self._client.fetch(replies.Command, request)).cmd_id

    async def touch(self) -> None:
        await self._client.send(self._api.list_sessions_without_preload_content())

    async def write(self, data: bytes) -> None:
        if not self._has_spoken.is_set():  # input that comes before the shell has made its pipe gets a 500
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_spoken.wait(), _FIRST_OUTPUT_SECONDS)
        body = SessionSendInputRequest(data=data.decode("ascii"))
        async with self._turn(len(data)):
            with ignoring(410):
                await self._client.send(
                    self._api.send_input_without_preload_content(self.session_id, self.command_id, body)
                )

    async def read(self) -> AsyncGenerator[Output | Exit, None]:
        url = f"{self._toolbox_url}/process/session/{self.session_id}/command/{self.command_id}/logs?follow=true"
        replayed = self._bytes_read  # every stream starts at the log's first byte
        hurry = aiohttp.ClientWSTimeout(ws_close=0.01)  # a dead stream would never confirm the close
        with translated():
            async with self._client.http.ws_connect(url, heartbeat=20, timeout=hurry) as socket:
                async for message in socket:
                    if message.type is not aiohttp.WSMsgType.BINARY:
                        break
                    self._has_spoken.set()
                    if replayed == self._bytes_read:  # the stream's first frame
                        self._replays_left -= 1
                    news, replayed = message.data[replayed:], max(replayed - len(message.data), 0)
                    self._bytes_read += len(news)
                    if news:
                        self._replays_left = _REPLAYS_WITHOUT_NEWS
                    elif not replayed:  # a dead driver's log is replayed too, so from here only news is life
                        self._replays_left = 0
                    elif self._replays_left >= 0:
                        yield Output(b"", is_stderr=False)
                    for line in self._lines.feed(news):
                        for event in _events(line):
                            yield event
        raise Unavailable("Daytona closed the output stream", "cut")

    @contextlib.asynccontextmanager
    async def _turn(self, size: int) -> AsyncIterator[None]:
        """Writes share one pipe, in which only small ones stay whole. A large one takes every lane."""
        async with contextlib.AsyncExitStack() as lanes:
            async with self._queue:
                for _ in range(1 if size <= _ATOMIC_WRITE_BYTES else _SMALL_WRITES_AT_ONCE):
                    await lanes.enter_async_context(self._lanes)
            yield


def _events(line: bytes) -> Iterator[Output | Exit]:
    """Stderr can break into a long line of stdout, which the driver then sends again."""
    stdout, has_stderr, stderr = line.partition(_STDERR)
    if stdout:
        yield Output(stdout.removeprefix(_STDOUT) + b"\n", is_stderr=False)
    if ended := _EXIT.fullmatch(stderr):
        yield Exit("has no python3" if ended[1] == b"127" else f"exited with status {int(ended[1])}")
    elif has_stderr:
        yield Output(stderr + b"\n", is_stderr=True)
