"""Daytona's 0.x API, under `/api`. It covers what fleet-rlm uses, and answers 501 to options that it would ignore."""

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_rlm.testing.emulator import files
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0 import sandboxes, sessions, snapshots, volumes, wire
from fleet_rlm.testing.emulator.wire import CLOUD, SANDBOX


def install(app: web.Application) -> None:
    """Call this before another API is installed, whose middlewares then never see these requests."""
    app.middlewares.append(_admit)
    app.add_routes([*sandboxes.routes, *snapshots.routes, *volumes.routes, *sessions.routes, *files.v0_routes])


@web.middleware
async def _admit(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The control plane and every toolbox take the account's key."""
    if not request.path.startswith("/api/"):
        return await handler(request)
    cloud = request.app[CLOUD]
    try:
        if request.match_info.http_exception:
            raise Refusal("NOT_FOUND", f"the emulator has no {request.method} {request.path}")
        if request.headers.get("Authorization") != f"Bearer {cloud.api_key}":
            raise Refusal("UNAUTHORIZED", "Invalid credentials")
        if sandbox_id := request.match_info.get("sandbox"):
            sandbox = cloud.sandboxes.get(sandbox_id)
            if sandbox is None or sandbox.status == "deleted":  # The proxy asks only whether the key may reach it.
                raise Refusal("UNAUTHORIZED", "authentication failed: Bearer token is invalid")
            request[SANDBOX] = sandbox
            sandbox.require_running()
            cloud.renew(sandbox, sandbox.lease_seconds)  # Each toolbox request counts as activity.
        return await request.match_info.handler(request)
    except Refusal as refusal:
        return wire.refuse(refusal)
