"""The toolbox's `/process/session`."""

import asyncio
import contextlib
import functools
import re
from typing import Any

import daytona_toolbox_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.faults import Faults, Stream, cut
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.command import Command
from fleet_rlm.testing.emulator.v0.wire import TOOLBOX, read, reply
from fleet_rlm.testing.emulator.v2.access import SANDBOX
from fleet_rlm.testing.emulator.v2.wire import Json

_FRAME_BYTES = 1024
_CLOSE_DELAY_SECONDS = 1
_ACTIVITY_SECONDS = 50
_FIRST_SDK_WITH_PREFIXES = [0, 27]

Session = dict[str, Command]


class _LogSocket(web.WebSocketResponse):
    async def write(self, data: Any) -> None:
        await self.send_bytes(bytes(data))


class SessionRoutes:
    def __init__(self, cloud: Cloud, faults: Faults) -> None:
        self._cloud = cloud
        self._faults = faults
        self._sessions: dict[Sandbox, dict[str, Session]] = {}

    def routes(self) -> list[web.RouteDef]:
        sessions = f"{TOOLBOX}/process/session"
        command = f"{sessions}/{{session}}/command/{{command}}"
        return [
            web.post(sessions, self.create),
            web.get(sessions, self.search),
            web.delete(f"{sessions}/{{session}}", self.delete),
            web.post(f"{sessions}/{{session}}/exec", self.execute),
            web.get(command, self.get_command),
            web.post(f"{command}/input", self.write),
            web.get(f"{command}/logs", self.read_log),
        ]

    async def create(self, request: web.Request) -> web.Response:
        name = (await read(request, models.CreateSessionRequest))["sessionId"]
        self._sessions = {sandbox: kept for sandbox, kept in self._sessions.items() if sandbox.status == "running"}
        sessions = self._sessions.setdefault(request[SANDBOX], {})
        if name in sessions:
            raise Refusal("CONFLICT", "session already exists")
        sessions[name] = {}
        return web.Response(status=201)

    async def search(self, request: web.Request) -> web.Response:
        sessions = self._sessions.get(request[SANDBOX], {}).items()
        found = [{"sessionId": name, "commands": [*map(_describe, session.values())]} for name, session in sessions]
        return reply(models.Session, found)

    async def delete(self, request: web.Request) -> web.Response:
        session = self._session(request)
        del self._sessions[request[SANDBOX]][request.match_info["session"]]
        await asyncio.gather(*(command.kill() for command in session.values()))
        return web.Response(status=204)

    async def execute(self, request: web.Request) -> web.Response:
        """It answers before the command has started, and a session's commands run one after another."""
        body, session = await read(request, models.SessionExecuteRequest), self._session(request)
        if not body.get("runAsync"):
            raise Refusal("NOT_IMPLEMENTED", "the emulator needs runAsync")
        echo, last = not body.get("suppressInputEcho"), next(reversed(session.values()), None)
        command = Command(self._cloud, request[SANDBOX], body["command"], echo=echo, after=last)
        session[command.id] = command
        return reply(models.SessionExecuteResponse, {"cmdId": command.id}, 202)

    async def get_command(self, request: web.Request) -> web.Response:
        command = self._command(request)
        command.exit_was_seen = command.exit_code is not None
        return reply(models.Command, _describe(command))

    async def write(self, request: web.Request) -> web.Response:
        body = await read(request, models.SessionSendInputRequest)
        await self._command(request).write(body["data"].encode(errors="replace"))
        return web.Response(status=204)

    async def read_log(self, request: web.Request) -> web.StreamResponse:
        command, socket = self._command(request), _LogSocket(compress=False)
        if request.query.get("follow") != "true" or not socket.can_prepare(request):
            raise Refusal("NOT_IMPLEMENTED", "the emulator gives a log only as a WebSocket that follows it")
        async with self._faults.stream(request, socket) as stream:
            sending = asyncio.create_task(self._send_log(stream, socket, command))
            try:
                async for _ in socket:  # Reading answers pings, and ends when the client leaves.
                    pass
            finally:
                sending.cancel()
        return socket

    async def _send_log(self, stream: Stream, socket: _LogSocket, command: Command) -> None:
        """Always from the first byte: there is no offset."""
        sandbox, sent, marked = stream.request[SANDBOX], 0, _asks_for_prefixes(stream.request)
        with contextlib.suppress(ConnectionError):
            while sandbox.status == "running":
                log = command.log if marked else command.unmarked_log()
                if frame := log[sent : sent + min(self._cloud.frame_bytes or _FRAME_BYTES, _FRAME_BYTES)]:
                    await stream.send(functools.partial(bytes, frame))
                    sent += len(frame)
                elif command.exit_code is not None:
                    await asyncio.sleep(_CLOSE_DELAY_SECONDS)
                    await socket.close()
                    return
                else:
                    await self._wait_for_change(sandbox, command)
            if not stream.silent:
                cut(stream.request)  # The daemon went with its sandbox, and could not say goodbye.

    async def _wait_for_change(self, sandbox: Sandbox, command: Command) -> None:
        command.changed.clear()
        try:
            async with asyncio.timeout(_ACTIVITY_SECONDS):
                await command.changed.wait()
        except TimeoutError:
            if sandbox.status == "running":  # An open stream keeps an idle sandbox running.
                self._cloud.renew(sandbox, sandbox.lease_seconds)

    def _session(self, request: web.Request) -> Session:
        session = self._sessions.get(request[SANDBOX], {}).get(request.match_info["session"])
        if session is None:
            raise Refusal("NOT_FOUND", "session not found")
        return session

    def _command(self, request: web.Request) -> Command:
        if command := self._session(request).get(request.match_info["command"]):
            return command
        raise Refusal("NOT_FOUND", "command not found")


def _asks_for_prefixes(request: web.Request) -> bool:
    if not (version := request.headers.get("X-Daytona-SDK-Version")):
        return request.headers.get("X-Daytona-Split-Output") == "true"
    release = re.match(r"v?(\d+)\.(\d+)", version)
    return not release or "dev" in version or [*map(int, release.groups())] >= _FIRST_SDK_WITH_PREFIXES


def _describe(command: Command) -> Json:
    return {"id": command.id, "command": command.text, "exitCode": command.exit_code}
