"""The HTTP application. `app.state.config` is its `ServerRuntimeConfig`."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from importlib.metadata import version
from importlib.util import find_spec

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.routing import Route

from fleet_rlm.observability.services import observability
from fleet_rlm.server.auth import Authenticator
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.errors import ErrorBody, handle_errors
from fleet_rlm.server.gate import Gate
from fleet_rlm.server.page import export_route
from fleet_rlm.server.page import routes as page
from fleet_rlm.server.public_git import public_repos_only
from fleet_rlm.server.routes import (
    changes,
    chat,
    health,
    identity,
    repo,
    runtime,
    sessions,
    traces,
    uploads,
    volume,
)
from fleet_rlm.server.services import open_services
from fleet_rlm.threads import in_thread


def create_app(config: ServerRuntimeConfig | None = None) -> FastAPI:
    """The page, the API and MCP as one ASGI application. Without `config`, the settings decide."""
    config, mcp = config or ServerRuntimeConfig(), None
    if find_spec("mcp"):
        from fleet_rlm.server.mcp.transports import Endpoint

        mcp = Endpoint()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            watching = ExitStack()  # First in, so that it sees the turns that the shutdown ends.
            stack.push_async_callback(in_thread, watching.close, to_the_end=True)
            await in_thread(lambda: watching.enter_context(observability(is_local=not config.is_shared)))
            if config.is_shared:
                stack.enter_context(public_repos_only())
            app.state.services = await stack.enter_async_context(open_services(config))
            if mcp:
                await stack.enter_async_context(mcp.running(config, app.state.services))
            yield

    app = FastAPI(
        title="fleet-rlm",
        version=version("fleet-rlm"),
        lifespan=lifespan,
        docs_url=None,  # These two pages load scripts from other hosts.
        redoc_url=None,
        redirect_slashes=False,
        responses={status: {"model": ErrorBody, "description": "An error"} for status in ("4XX", "5XX")},
    )
    app.state.config = config
    app.state.authenticator = Authenticator(config)
    app.state.open_sockets = Counter()
    handle_errors(app)
    app.add_middleware(Gate, config, app.state.authenticator)
    app.add_middleware(CORSMiddleware, config.allowed_origins, allow_methods=["*"], allow_headers=["*"])

    for routes in sessions, uploads, export_route, changes, repo, chat, identity, runtime, volume, traces:
        app.include_router(routes.router, prefix="/api/v1")
    if mcp:
        app.router.routes.append(Route("/mcp", mcp))
    app.include_router(health.router)
    app.include_router(page.router)
    return app
