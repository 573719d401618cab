"""The toolbox's `/processes`."""

import asyncio
import base64
import contextlib
import re
import signal

from aiohttp import web
from daytona.v2._gen import toolbox

from fleet_rlm.testing.emulator.faults import cut
from fleet_rlm.testing.emulator.process import Process
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2 import logs
from fleet_rlm.testing.emulator.v2.wire import TOOLBOX, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, FAULTS, SANDBOX, Json, number, require_supported, timestamp

_DEFAULTS = {"kind": "exec", "stdin": "closed", "keepLogs": "on_exit_ttl", "cwd": "/"}
_ECHOED = (*_DEFAULTS, "argv", "shellCommand", "name", "tag", "timeoutMs")
_SIGNALS = ("SIGTERM", "SIGKILL", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")

routes = web.RouteTableDef()


@routes.post(f"{TOOLBOX}/processes")
async def _start(request: web.Request) -> web.Response:
    body = await read(request, toolbox.CreateProcessRequest)
    require_supported(body, (*_ECHOED, "env"))
    require_supported([body.get("kind", "exec")], ["exec"])
    if bool(body.get("argv")) == bool(body.get("shellCommand")):
        raise Refusal("BAD_REQUEST", "give exactly one of argv and shellCommand")
    for key in "name", "tag":
        if key in body and not re.fullmatch(r"[A-Za-z0-9._-]{1,128}", body[key]):
            raise Refusal("BAD_REQUEST", f"{key} must be a safe identifier")
    process = await request.app[CLOUD].start_process(
        request[SANDBOX],
        body.get("argv") or ["/bin/sh", "-c", body["shellCommand"]],
        name=body.get("name"),
        env=body.get("env", {}),
        cwd=body.get("cwd"),
        open_stdin=body.get("stdin") == "open",
        timeout=body.get("timeoutMs", 0) / 1000 or None,
    )
    process.options = _DEFAULTS | {key: body[key] for key in _ECHOED if key in body}
    if wait_ms := number(request, "waitMs", 0):
        await process.wait(wait_ms / 1000)
    first_page = logs.Reader(process.log, None, request.query["logs"]).page() if "logs" in request.query else None
    return reply(toolbox.ProcessDto, {**_describe(process), "logs": first_page}, 201)


@routes.get(f"{TOOLBOX}/processes")
async def _search(request: web.Request) -> web.Response:
    require_supported(request.query, ("name", "tag", "kind", "state"))
    wanted = {key: value for key, value in request.query.items() if (key, value) != ("state", "all")}
    described = map(_describe, request[SANDBOX].processes.values())
    items = [item for item in described if wanted.items() <= item.items()]
    return reply(toolbox.ProcessListResponse, {"items": items})


@routes.get(f"{TOOLBOX}/processes/{{id}}")
async def _get(request: web.Request) -> web.Response:
    return reply(toolbox.ProcessDto, _describe(_process(request)))


@routes.get(f"{TOOLBOX}/processes/{{id}}/wait")
async def _wait(request: web.Request) -> web.Response:
    process = _process(request)
    await process.wait(number(request, "timeoutMs", 60_000) / 1000 or None)
    return reply(toolbox.ExitResult, _outcome(process) or {"reason": "timed_out"})


@routes.post(f"{TOOLBOX}/processes/{{id}}/stdin")
async def _write(request: web.Request) -> web.Response:
    body = await read(request, toolbox.StdinRequest)
    text, encoding = body.get("data", ""), body.get("encoding", "text")
    if encoding not in ("text", "base64"):
        raise Refusal("BAD_REQUEST", f"unknown encoding {encoding!r}")
    try:
        data = text.encode() if encoding == "text" else base64.b64decode(text, validate=True)
    except ValueError as error:
        raise Refusal("BAD_REQUEST", f"data is not {encoding}: {error}") from None
    _process(request).write(data, eof=body.get("eof", False))
    return web.Response(status=204)


@routes.post(f"{TOOLBOX}/processes/{{id}}/signals")
async def _send_signal(request: web.Request) -> web.Response:
    body = await read(request, toolbox.SignalRequest)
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


@routes.get(f"{TOOLBOX}/processes/{{id}}/logs")
async def _read_log(request: web.Request) -> web.StreamResponse:
    process = _process(request)
    after = request.query.get("cursor") or request.headers.get("Last-Event-ID")
    reader = logs.Reader(process.log, after, request.query.get("encoding", "text"))
    if request.query.get("follow") != "true":
        return reply(toolbox.ProcessLogsResponse, reader.page(number(request, "limit", 0)))

    def last_events() -> bytes:
        end = {"cursor": logs.cursor(reader.position)}
        state = logs.event("state", toolbox.ProcessStateEventDto, {**_describe(process), **end})
        return state + logs.event("eof", toolbox.ProcessEofEventDto, end)

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    async with request.app[FAULTS].stream(request, response) as stream:
        while not reader.at_end:
            await process.log.wait(reader.position)
            await stream.send(reader.events)
        if request[SANDBOX].status == "running" or stream.silent:
            await stream.send(last_events)
        else:
            cut(request)  # The daemon went with its sandbox, and could not say goodbye.
    return response


def _describe(process: Process) -> Json:
    described = {**process.options, "id": process.id, "createdAt": timestamp(process.created_at)}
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
