"""The toolbox's `/processes`."""

import asyncio
import base64
import contextlib
import re
import signal
from weakref import WeakKeyDictionary

from aiohttp import web
from daytona.v2._gen.toolbox.models.create_process_request import CreateProcessRequest
from daytona.v2._gen.toolbox.models.exit_result import ExitResult
from daytona.v2._gen.toolbox.models.process_dto import ProcessDto
from daytona.v2._gen.toolbox.models.process_eof_event_dto import ProcessEofEventDto
from daytona.v2._gen.toolbox.models.process_list_response import ProcessListResponse
from daytona.v2._gen.toolbox.models.process_logs_response import ProcessLogsResponse
from daytona.v2._gen.toolbox.models.process_state_event_dto import ProcessStateEventDto
from daytona.v2._gen.toolbox.models.signal_request import SignalRequest
from daytona.v2._gen.toolbox.models.stdin_request import StdinRequest

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.faults import Faults, cut
from fleet_rlm.testing.emulator.process import Process
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2 import logs
from fleet_rlm.testing.emulator.v2.access import SANDBOX, TOOLBOX
from fleet_rlm.testing.emulator.v2.wire import Json, number, read, reply, require_supported, timestamp

_DEFAULTS = {"kind": "exec", "stdin": "closed", "keepLogs": "on_exit_ttl", "cwd": "/"}
_ECHOED = (*_DEFAULTS, "argv", "shellCommand", "name", "tag", "timeoutMs")
_SIGNALS = ("SIGTERM", "SIGKILL", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


class ProcessRoutes:
    def __init__(self, cloud: Cloud, faults: Faults) -> None:
        self._cloud = cloud
        self._faults = faults
        self._requested: WeakKeyDictionary[Process, Json] = WeakKeyDictionary()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(f"{TOOLBOX}/processes", self.start),
            web.get(f"{TOOLBOX}/processes", self.search),
            web.get(f"{TOOLBOX}/processes/{{id}}", self.get),
            web.get(f"{TOOLBOX}/processes/{{id}}/wait", self.wait),
            web.get(f"{TOOLBOX}/processes/{{id}}/logs", self.read_log),
            web.post(f"{TOOLBOX}/processes/{{id}}/stdin", self.write),
            web.post(f"{TOOLBOX}/processes/{{id}}/signals", self.send_signal),
        ]

    async def start(self, request: web.Request) -> web.Response:
        body = await read(request, CreateProcessRequest)
        require_supported(body, (*_ECHOED, "env"))
        require_supported([body.get("kind", "exec")], ["exec"])
        if bool(body.get("argv")) == bool(body.get("shellCommand")):
            raise Refusal("BAD_REQUEST", "give exactly one of argv and shellCommand")
        for key in "name", "tag":
            if key in body and not re.fullmatch(r"[A-Za-z0-9._-]{1,128}", body[key]):
                raise Refusal("BAD_REQUEST", f"{key} must be a safe identifier")
        process = await self._cloud.start_process(
            request[SANDBOX],
            body.get("argv") or ["/bin/sh", "-c", body["shellCommand"]],
            name=body.get("name"),
            env=body.get("env", {}),
            cwd=body.get("cwd"),
            open_stdin=body.get("stdin") == "open",
            timeout=body.get("timeoutMs", 0) / 1000 or None,
        )
        self._requested[process] = _DEFAULTS | {key: body[key] for key in _ECHOED if key in body}
        if wait_ms := number(request, "waitMs", 0):
            await process.wait(wait_ms / 1000)
        first_page = logs.Reader(process.log, None, request.query["logs"]).page() if "logs" in request.query else None
        return reply(ProcessDto, {**self._describe(process), "logs": first_page}, 201)

    async def search(self, request: web.Request) -> web.Response:
        require_supported(request.query, ("name", "tag", "kind", "state"))
        wanted = {key: value for key, value in request.query.items() if (key, value) != ("state", "all")}
        described = map(self._describe, request[SANDBOX].processes.values())
        items = [item for item in described if wanted.items() <= item.items()]
        return reply(ProcessListResponse, {"items": items})

    async def get(self, request: web.Request) -> web.Response:
        return reply(ProcessDto, self._describe(_process(request)))

    async def wait(self, request: web.Request) -> web.Response:
        process = _process(request)
        await process.wait(number(request, "timeoutMs", 60_000) / 1000 or None)
        return reply(ExitResult, _outcome(process) or {"reason": "timed_out"})

    async def write(self, request: web.Request) -> web.Response:
        body = await read(request, StdinRequest)
        text, encoding = body.get("data", ""), body.get("encoding", "text")
        if encoding not in ("text", "base64"):
            raise Refusal("BAD_REQUEST", f"unknown encoding {encoding!r}")
        try:
            data = text.encode() if encoding == "text" else base64.b64decode(text, validate=True)
        except ValueError as error:
            raise Refusal("BAD_REQUEST", f"data is not {encoding}: {error}") from None
        _process(request).write(data, eof=body.get("eof", False))
        return web.Response(status=204)

    async def send_signal(self, request: web.Request) -> web.Response:
        body = await read(request, SignalRequest)
        first, then = body.get("signal") or "SIGTERM", body.get("escalateTo", "SIGKILL")
        if first not in _SIGNALS or then not in _SIGNALS:
            raise Refusal("BAD_REQUEST", f"a signal must be one of {', '.join(_SIGNALS)}")
        process = _process(request)
        process.signal(signal.Signals[first])

        def escalate() -> None:
            with contextlib.suppress(Refusal):
                process.signal(signal.Signals[then])

        if grace_ms := body.get("escalateAfterMs"):
            asyncio.get_running_loop().call_later(grace_ms / 1000, escalate)
        return web.Response(status=204)

    async def read_log(self, request: web.Request) -> web.StreamResponse:
        process = _process(request)
        after = request.query.get("cursor") or request.headers.get("Last-Event-ID")
        reader = logs.Reader(process.log, after, request.query.get("encoding", "text"))
        if request.query.get("follow") != "true":
            return reply(ProcessLogsResponse, reader.page(number(request, "limit", 0)))

        def last_events() -> bytes:
            end = {"cursor": logs.cursor(reader.position)}
            state = logs.event("state", ProcessStateEventDto, {**self._describe(process), **end})
            return state + logs.event("eof", ProcessEofEventDto, end)

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        async with self._faults.stream(request, response) as stream:
            while not reader.at_end:
                await process.log.wait(reader.position)
                await stream.send(reader.events)
            if request[SANDBOX].status == "running" or stream.silent:
                await stream.send(last_events)
            else:
                cut(request)  # The daemon went with its sandbox, and could not say goodbye.
        return response

    def _describe(self, process: Process) -> Json:
        described = {**self._requested[process], "id": process.id, "createdAt": timestamp(process.created_at)}
        if process.returncode is not None:
            described.pop("name", None)  # A name is an alias of a live process only.
        state = "running" if process.returncode is None else "terminal"
        return {**described, "state": state, **_outcome(process), **logs.head(process.log)}


def _process(request: web.Request) -> Process:
    process = request[SANDBOX].processes.get(request.match_info["id"])
    if process is None:
        raise Refusal("PROCESS_NOT_FOUND", f"process {request.match_info['id']} not found")
    return process


def _outcome(process: Process) -> Json:
    if process.returncode is None:
        return {}
    for known in signal.Signals:
        if process.returncode in (128 + known, -known):
            return {"reason": "timed_out" if process.timed_out else "signaled", "signal": known.name}
    return {"reason": "exited", "exitCode": process.returncode}
