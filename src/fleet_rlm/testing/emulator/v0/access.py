"""Who may call: the control plane and every toolbox take the account's key."""

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.wire import API, refuse
from fleet_rlm.testing.emulator.v2.access import SANDBOX


class Access:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not request.path.startswith(f"{API}/"):
            return await handler(request)
        try:
            if request.match_info.http_exception:
                raise Refusal("NOT_FOUND", f"the emulator has no {request.method} {request.path}")
            if request.headers.get("Authorization") != f"Bearer {self._cloud.api_key}":
                raise Refusal("UNAUTHORIZED", "Invalid credentials")
            if sandbox_id := request.match_info.get("sandbox"):
                sandbox = self._cloud.sandboxes.get(sandbox_id)
                if sandbox is None or sandbox.status == "deleted":  # The proxy asks only whether the key may reach it.
                    raise Refusal("UNAUTHORIZED", "authentication failed: Bearer token is invalid")
                request[SANDBOX] = sandbox
                sandbox.require_running()
                self._cloud.renew(sandbox, sandbox.lease_seconds)  # Each toolbox request counts as activity.
            return await request.match_info.handler(request)
        except Refusal as refusal:
            return refuse(refusal)
