"""The HTTP application. `app.state.config` is its `ServerRuntimeConfig`."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI
from fastapi.middleware.cors import CORSMiddleware

from fleet_rlm.server.auth import Authenticator
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.conversations import open_conversations
from fleet_rlm.server.errors import ErrorBody, handle_errors
from fleet_rlm.server.gate import Gate
from fleet_rlm.server.page import routes as page
from fleet_rlm.server.routes import chat, health, sessions


def create_app(config: ServerRuntimeConfig | None = None) -> FastAPI:
    config = config or ServerRuntimeConfig()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as services:
            app.state.conversations = await services.enter_async_context(open_conversations(config))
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
    app.state.ready_checks = [lambda: app.state.conversations.store.ping()]
    handle_errors(app)
    app.add_middleware(Gate, config, app.state.authenticator)
    app.add_middleware(CORSMiddleware, config.allowed_origins, allow_methods=["*"], allow_headers=["*"])

    api = APIRouter(prefix="/api/v1")
    api.include_router(sessions.router)
    api.include_router(chat.router)
    app.include_router(api)
    app.include_router(health.router)
    app.include_router(page.router)
    return app
