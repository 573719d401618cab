"""The toolbox's `/process/session`."""

import asyncio
import contextlib
import functools
import re
from typing import Any

import daytona_toolbox_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.faults import Stream, cut
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.command import Command
from fleet_rlm.testing.emulator.v0.wire import TOOLBOX, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, FAULTS, SANDBOX, Json

_SESSIONS = f"{TOOLBOX}/process/session"
_COMMAND = f"{_SESSIONS}/{{session}}/command/{{command}}"
_FRAME_BYTES = 1024
_CLOSE_DELAY_SECONDS = 1
_ACTIVITY_SECONDS = 50
_FIRST_SDK_WITH_PREFIXES = [0, 27]


class _LogSocket(web.WebSocketResponse):
    async def write(self, data: Any) -> None:
        await self.send_bytes(bytes(data))


routes = web.RouteTableDef()


@routes.post(_SESSIONS)
async def _create(request: web.Request) -> web.Response:
    name = (await read(request, models.CreateSessionRequest))["sessionId"]
    sessions = request[SANDBOX].sessions
    if name in sessions:
        raise Refusal("CONFLICT", "session already exists")
    sessions[name] = {}
    return web.Response(status=201)


@routes.get(_SESSIONS)
async def _search(request: web.Request) -> web.Response:
    sessions = request[SANDBOX].sessions.items()
    found = [{"sessionId": name, "commands": [*map(_describe, session.values())]} for name, session in sessions]
    return reply(models.Session, found)


@routes.delete(f"{_SESSIONS}/{{session}}")
async def _delete(request: web.Request) -> web.Response:
    session = _session(request)
    del request[SANDBOX].sessions[request.match_info["session"]]
    await asyncio.gather(*(command.kill() for command in session.values()))
    return web.Response(status=204)


@routes.post(f"{_SESSIONS}/{{session}}/exec")
async def _execute(request: web.Request) -> web.Response:
    """It answers before the command has started, and a session's commands run one after another."""
    body, session = await read(request, models.SessionExecuteRequest), _session(request)
    if not body.get("runAsync"):
        raise Refusal("NOT_IMPLEMENTED", "the emulator needs runAsync")
    echo, last = not body.get("suppressInputEcho"), next(reversed(session.values()), None)
    command = Command(request.app[CLOUD], request[SANDBOX], body["command"], echo=echo, after=last)
    session[command.id] = command
    return reply(models.SessionExecuteResponse, {"cmdId": command.id}, 202)


@routes.get(_COMMAND)
async def _get_command(request: web.Request) -> web.Response:
    command = _command(request)
    command.exit_was_seen = command.exit_code is not None
    return reply(models.Command, _describe(command))


@routes.post(f"{_COMMAND}/input")
async def _write(request: web.Request) -> web.Response:
    body = await read(request, models.SessionSendInputRequest)
    await _command(request).write(body["data"].encode(errors="replace"))
    return web.Response(status=204)


@routes.get(f"{_COMMAND}/logs")
async def _read_log(request: web.Request) -> web.StreamResponse:
    command, socket = _command(request), _LogSocket(compress=False)
    if request.query.get("follow") != "true" or not socket.can_prepare(request):
        raise Refusal("NOT_IMPLEMENTED", "the emulator gives a log only as a WebSocket that follows it")
    async with request.app[FAULTS].stream(request, socket) as stream:
        sending = asyncio.create_task(_send_log(stream, socket, command))
        try:
            async for _ in socket:  # Reading answers pings, and ends when the client leaves.
                pass
        finally:
            sending.cancel()
    return socket


async def _send_log(stream: Stream, socket: _LogSocket, command: Command) -> None:
    """Always from the first byte: there is no offset."""
    cloud, sandbox = stream.request.app[CLOUD], stream.request[SANDBOX]
    sent, marked = 0, _asks_for_prefixes(stream.request)
    with contextlib.suppress(ConnectionError):
        while sandbox.status == "running":
            log = command.log if marked else command.unmarked_log()
            if frame := log[sent : sent + min(cloud.frame_bytes or _FRAME_BYTES, _FRAME_BYTES)]:
                await stream.send(functools.partial(bytes, frame))
                sent += len(frame)
            elif command.exit_code is not None:
                await asyncio.sleep(_CLOSE_DELAY_SECONDS)
                await socket.close()
                return
            else:
                await _wait_for_change(cloud, sandbox, command)
        if not stream.silent:
            cut(stream.request)  # The daemon went with its sandbox, and could not say goodbye.


async def _wait_for_change(cloud: Cloud, sandbox: Sandbox, command: Command) -> None:
    command.changed.clear()
    try:
        async with asyncio.timeout(_ACTIVITY_SECONDS):
            await command.changed.wait()
    except TimeoutError:
        if sandbox.status == "running":  # An open stream keeps an idle sandbox running.
            cloud.renew(sandbox, sandbox.lease_seconds)


def _session(request: web.Request) -> dict[str, Command]:
    session = request[SANDBOX].sessions.get(request.match_info["session"])
    if session is None:
        raise Refusal("NOT_FOUND", "session not found")
    return session


def _command(request: web.Request) -> Command:
    if command := _session(request).get(request.match_info["command"]):
        return command
    raise Refusal("NOT_FOUND", "command not found")


def _asks_for_prefixes(request: web.Request) -> bool:
    if not (version := request.headers.get("X-Daytona-SDK-Version")):
        return request.headers.get("X-Daytona-Split-Output") == "true"
    release = re.match(r"v?(\d+)\.(\d+)", version)
    return not release or "dev" in version or [*map(int, release.groups())] >= _FIRST_SDK_WITH_PREFIXES


def _describe(command: Command) -> Json:
    return {"id": command.id, "command": command.text, "exitCode": command.exit_code}
