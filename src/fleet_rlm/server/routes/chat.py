"""The chat socket. It only relays: turns belong to `Conversations`, and outlive it."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from fleet_rlm.server import frames
from fleet_rlm.server.auth import Identity, authenticate_websocket
from fleet_rlm.server.conversations.service import Conversations
from fleet_rlm.server.errors import ApiError, as_api_error, checked

logger = logging.getLogger(__name__)

router = APIRouter()

MAX_ANSWERS = 256
"""Turns being followed and commands being awaited, on one socket."""

_NOTICES = ".notices"
"""No turn's id has a dot."""

_Ids = dict[str, str | None]


@router.websocket("/ws/chat")
async def chat(websocket: WebSocket) -> None:
    """Take frames until the socket closes or the login expires."""
    state = websocket.app.state
    if not (user := await authenticate_websocket(websocket)):
        return
    if state.open_sockets[user] >= state.config.max_sockets_per_user:
        await websocket.close(1013, "too_many_sockets")
        return
    state.open_sockets += {user: 1}
    try:
        async with asyncio.timeout(user.expires and user.expires - time.time()):
            await _Chat(websocket, state.services.conversations, user).serve()
    except TimeoutError:
        with suppress(WebSocketDisconnect, RuntimeError):
            await websocket.close(1008, "unauthorized")
    finally:
        state.open_sockets -= {user: 1}  # Unlike `[user] -= 1`, this forgets a user at 0.


class _Chat:
    def __init__(self, websocket: WebSocket, service: Conversations, user: Identity) -> None:
        self._websocket, self._service, self._user = websocket, service, user
        self._answers: dict[asyncio.Task[None], str | None] = {}
        """Each with what it follows: a turn's id, or `_NOTICES`."""

    async def serve(self) -> None:
        try:
            while (received := await self._websocket.receive())["type"] == "websocket.receive":
                ids = frames.echo({})
                async with self._telling_errors(ids):
                    data = frames.decode(received.get("text"), self._websocket.app.state.config.max_body_bytes)
                    ids |= frames.echo(data)
                    await self._handle(frames.parse(data), ids)
        finally:
            for answer in self._answers:
                answer.cancel()

    async def _handle(self, frame: frames.Frame, ids: _Ids) -> None:
        service, user = self._service, self._user
        match frame:
            case frames.Cancel():
                await service.cancel(user, frame.session_id)
                await self._send("command_result", **ids, command="cancel", result=True, warnings=[])
            case frames.Command(command="resolve_hitl"):
                await service.resolve_hitl(user, frame.session_id, **dict(checked(frames.Resolution, frame.args)))
                await self._send("command_result", **ids, command=frame.command, result=True, warnings=[])
            case _ if len(self._answers) >= MAX_ANSWERS:
                raise ApiError(429, "too_many_turns", "This socket is waiting for too many answers.")
            case frames.Command():
                self._answer(ids, None, lambda: self._run(frame, ids))
            case frames.Resume():
                turn_id, _, after = frame.after.partition(".")
                self._answer(ids, turn_id, lambda: self._follow(frame.session_id, turn_id, int(after)))
            case frames.Watch():
                self._answer(ids, _NOTICES, lambda: self._watch(ids))
            case frames.Message():
                turn = await service.start_turn(
                    user,
                    frame.content,
                    frame.session_id,
                    mode=frame.execution_mode,
                    repo_url=frame.repo_url,
                    repo_ref=frame.repo_ref,
                )
                ids["session_id"] = turn.session_id
                await self._send("started", **ids, turn_id=turn.id)
                self._answer(ids, turn.id, lambda: self._follow(turn.session_id, turn.id, 0))

    def _answer(self, ids: _Ids, follows: str | None, work: Callable[[], Awaitable[None]]) -> None:
        """In the background, so that the next frame, which may be a `cancel`, is read."""

        async def answer() -> None:
            async with self._telling_errors(ids):
                await work()

        for earlier, followed in self._answers.items():
            if follows and followed == follows:
                earlier.cancel()
        task = asyncio.create_task(answer())
        self._answers[task] = follows
        task.add_done_callback(self._answers.pop)

    async def _run(self, frame: frames.Command, ids: _Ids) -> None:
        result, warnings = await self._service.command(self._user, frame.session_id, frame.command, frame.args)
        await self._send("command_result", **ids, command=frame.command, result=result, warnings=warnings)

    async def _follow(self, session_id: str, turn_id: str, after: int) -> None:
        async for event in self._service.follow(self._user, session_id, turn_id, after):
            await self._send("event", session_id=session_id, turn_id=turn_id, event=event.model_dump(mode="json"))
            await asyncio.sleep(0)  # A send that finds room in the buffer lets nobody else run.

    async def _watch(self, ids: _Ids) -> None:
        with self._service.notices.watch(self._user) as watcher:
            await self._send("command_result", **ids, command="watch", result=True, warnings=[])
            while True:
                session_id, deleted = await watcher.next()
                await self._send("changed", session_id=session_id, deleted=deleted)

    @asynccontextmanager
    async def _telling_errors(self, ids: _Ids) -> AsyncIterator[None]:
        try:
            yield
        except Exception as cause:
            if (error := as_api_error(cause)).code == "internal_error":
                logger.exception("A chat frame failed")
            await self._send("error", **ids, code=error.code, message=error.message)

    async def _send(self, kind: str, /, **fields: Any) -> None:
        """It waits while the client does not read, so nothing queues up for a slow one."""
        text = json.dumps({"type": kind, **fields})
        with suppress(WebSocketDisconnect, RuntimeError):  # `serve` learns that the socket has closed.
            await self._websocket.send_text(text)
