"""What every HTTP request passes before any of its body is read. A new route is closed unless it is listed here."""

import math
import re

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fleet_rlm.server.auth import Authenticator
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.units import in_units

_PUBLIC = re.compile(r"/|/health|/ready|/static/.*")
_UPLOAD = re.compile(r"/api/v1/sessions/[^/]+/uploads/[^/]+")
"""These routes stream their bodies, and keep their own limits."""


class Gate:
    """ASGI middleware that checks the address, the login and the body's size, and keeps answers out of caches."""

    def __init__(self, app: ASGIApp, config: ServerRuntimeConfig, authenticator: Authenticator) -> None:
        self._app, self._config, self._authenticator = app, config, authenticator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        connection, config = HTTPConnection(scope), self._config
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        limit = math.inf if _UPLOAD.fullmatch(path) else config.max_body_bytes
        received = 0
        too_large = ApiError(413, "too_large", f"The request's body is over {in_units(config.max_body_bytes)}.")

        async def bounded_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:
                raise too_large
            return message

        async def private_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(raw=list(message.get("headers", ())))
                headers.setdefault("cache-control", "no-store")
                headers.setdefault("x-content-type-options", "nosniff")
                message["headers"] = headers.raw
            await send(message)

        try:
            self._authenticator.check_address(connection)
            if not _PUBLIC.fullmatch(path):
                connection.state.identity = await self._authenticator.identify(connection)
            if (length := connection.headers.get("content-length", "")).isdecimal() and int(length) > limit:
                raise too_large
        except ApiError as error:
            return await error.response()(scope, receive, private_send)
        return await self._app(scope, bounded_receive, private_send)
