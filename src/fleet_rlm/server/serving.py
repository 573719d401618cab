"""Listening on a port."""

import os
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from urllib.parse import quote

import uvicorn

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.server.app import create_app
from fleet_rlm.server.config import ServerRuntimeConfig

_GRACE_SECONDS = 2
"""For open requests at a stop. Giving the sandboxes back comes after it, and has no limit."""


def listen(host: str, port: int) -> socket.socket:
    """A socket whose connections send each write at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise ConfigurationError(
            f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host."
        ) from None
    # asyncio does not set this on a socket made like ours, and a reply's body would wait 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(config: ServerRuntimeConfig, on_start: Callable[[str], object]) -> None:
    """Until SIGTERM or Ctrl-C. `on_start` gets the page's link once the server answers."""
    app, listener = create_app(config), listen(config.host, config.port)
    host = f"[{config.host}]" if ":" in config.host else config.host
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    login = "" if config.is_shared else f"#token={quote(config.token.get_secret_value(), safe='')}"

    services = AsyncExitStack()

    class Server(uvicorn.Server):
        """uvicorn's own lifespan turns a bad setting into a traceback, and skips the clean-up at a second Ctrl-C."""

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await services.enter_async_context(app.router.lifespan_context(app))
            await super().startup(sockets)
            on_start(f"http://{host}:{listener.getsockname()[1]}/{login}")

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            async with services:
                await super().shutdown(sockets)

    options = uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        timeout_graceful_shutdown=_GRACE_SECONDS,
        ws_max_size=4 * config.max_body_bytes,  # Below this, a message that is too large gets an error, not a close.
    )
    with listener:
        Server(options).run([listener])
