"""Daytona's v2 API. It covers what fleet-rlm uses, and answers 501 to options that it would otherwise ignore."""

from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_rlm.testing.emulator import files
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2 import images, processes, sandboxes, volumes, wire
from fleet_rlm.testing.emulator.wire import CLOUD, SANDBOX


def install(app: web.Application) -> None:
    """Serve this API at the root."""
    app.middlewares.append(_admit)
    app.add_routes([*sandboxes.routes, *images.routes, *volumes.routes, *processes.routes, *files.v2_routes])


@web.middleware
async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The control plane takes the account's key, and a sandbox's toolbox takes a token of its own."""
    cloud = request.app[CLOUD]
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    try:
        if error := request.match_info.http_exception:
            raise Refusal(HTTPStatus(error.status).name, f"the emulator has no {request.method} {request.path}")
        if sandbox_id := request.match_info.get("toolbox"):
            sandbox = cloud.sandboxes.get(sandbox_id)
            if scheme != "Bearer" or sandbox is None or sandbox.tokens.get(secret, 0) <= cloud.now():
                raise Refusal("UNAUTHORIZED", "invalid or expired sandbox token")
            request[SANDBOX] = sandbox
            sandbox.require_running()
        elif (scheme, secret) != ("Bearer", cloud.api_key):
            raise Refusal("UNAUTHORIZED", "invalid API key")
        return await handler(request)
    except Refusal as refusal:
        return wire.refuse(request, refusal)
