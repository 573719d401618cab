"""MCP over stdio and over HTTP."""

import asyncio
import itertools
import logging
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from dspy.primitives.code_interpreter import CodeInterpreterError
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Receive, Scope, Send

from fleet_rlm.runs.budget import TOTAL_METER, Budget, Meter
from fleet_rlm.server.access import Access, offered
from fleet_rlm.server.auth import LOCAL_USER, Identity
from fleet_rlm.server.config import MCPRuntimeConfig, ServerRuntimeConfig
from fleet_rlm.server.errors import ApiError, as_api_error, checked
from fleet_rlm.server.mcp.made import read_resource
from fleet_rlm.server.mcp.paths import without_roots
from fleet_rlm.server.mcp.tools import TOOLS, Call, text_result
from fleet_rlm.server.services import Services, open_services
from fleet_rlm.threads import in_thread

logger = logging.getLogger(__name__)

_PROGRESS_CHARACTERS = 200


def _server(config: MCPRuntimeConfig, services: Services) -> Server[Any]:
    schemas = {name: tool.model_json_schema() for name, tool in TOOLS.items()}
    tools = [
        types.Tool(name=name, description=schema.pop("description"), input_schema=schema, annotations=TOOLS[name].hints)
        for name, schema in schemas.items()
    ]

    async def list_tools(context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in TOOLS:
            raise MCPError(types.INVALID_PARAMS, f"There is no such tool. The tools are {', '.join(TOOLS)}.")
        user, steps = _user(context), itertools.count(1)

        async def report(text: str) -> None:
            message = text.strip()[:_PROGRESS_CHARACTERS].encode(errors="replace").decode()
            await context.session.report_progress(next(steps), message=message)

        try:
            tool = checked(TOOLS[params.name], params.arguments or {})
            return await services.work.run(user, lambda: tool.run(Call(config, user, services, report)))
        except Exception as error:
            if not isinstance(error, ApiError | CodeInterpreterError):
                logger.exception("The tool %s failed", params.name)
            told = as_api_error(error)
            # A refusal quotes only the client, which could otherwise try guesses at where the roots are.
            message = told.message if told is error else without_roots(config, told.message)
            return text_result(message, structured_content={"code": told.code, "message": message}, is_error=True)

    async def list_resources(context: ServerRequestContext[Any], _: object) -> types.ListResourcesResult:
        return types.ListResourcesResult(resources=[])  # Results link to them.

    async def read(
        context: ServerRequestContext[Any], params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        access = Access(config, _user(context))
        return types.ReadResourceResult(contents=[await in_thread(lambda: read_resource(access, params.uri))])

    return Server(
        "fleet-rlm",
        version=version("fleet-rlm"),
        instructions=f"Runs Python in sandboxes, and answers questions about large files. {offered(config)}",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_read_resource=read,
    )


def _user(context: ServerRequestContext[Any]) -> Identity:
    return LOCAL_USER if context.request is None else context.request.state.identity


class Endpoint:
    """`/mcp`. `Gate` has checked the login, the host, the origin and the size."""

    _sessions: StreamableHTTPSessionManager

    @asynccontextmanager
    async def running(self, config: ServerRuntimeConfig, services: Services) -> AsyncIterator[None]:
        """It takes requests only inside this."""
        server = _server(config, services)
        self._sessions = StreamableHTTPSessionManager(server, max_request_body_size=config.max_body_bytes)
        async with self._sessions.run():
            yield

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # By this the SDK keeps a session to the user who opened it.
        owner = Access(scope["app"].state.config, scope["state"]["identity"]).key
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=owner, scopes=[]))
        await self._sessions.handle_request(scope, receive, send)


async def serve_stdio(config: MCPRuntimeConfig, total: Budget | None = None) -> None:
    """Until stdin ends, or a signal ends the process. Either way the sandboxes are given back first.

    The model calls, tokens and cost of all runs together stay within `total`.
    """
    TOTAL_METER.set(Meter(total) if total else None)
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[Any] = loop.create_future()

    def note(number: int) -> None:
        if not stop.done():
            stop.set_result(number)

    for number in signal.SIGINT, signal.SIGTERM:
        if sys.platform == "win32":  # Its event loop takes no signal handlers.
            signal.signal(number, lambda number, _: loop.call_soon_threadsafe(note, number))
        else:
            loop.add_signal_handler(number, note, number)

    async def serve(server: Server[Any]) -> None:
        async with stdio_server() as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    async with open_services(config) as services:
        serving = asyncio.create_task(serve(_server(config, services)))
        await asyncio.wait([serving, stop], return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
    if stop.done():  # The SDK's read of stdin cannot be cancelled, so returning would hang.
        signal.signal(stop.result(), signal.SIG_DFL)
        signal.raise_signal(stop.result())
    serving.result()
