"""Who may call: the control plane takes the account's key, and a sandbox's toolbox takes a token of its own."""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.refusal import Refusal

TOOLBOX = "/toolbox/{toolbox}"
SANDBOX = web.RequestKey("sandbox", Sandbox)
"""The running sandbox that a toolbox request is for."""


class Access:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._tokens: dict[str, tuple[str, float]] = {}

    def mint(self, sandbox: Sandbox, seconds: int | None = None) -> tuple[str, float]:
        """A token, and when it expires."""
        token, expires_at = secrets.token_urlsafe(24), self._cloud.now() + (seconds or 3600)
        self._tokens[token] = sandbox.id, expires_at
        return token, expires_at

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if sandbox_id := request.match_info.get("toolbox"):
            owner, expires_at = self._tokens.get(secret, ("", 0))
            if scheme != "Bearer" or owner != sandbox_id or expires_at <= self._cloud.now():
                raise Refusal("UNAUTHORIZED", "invalid or expired sandbox token")
            request[SANDBOX] = self._cloud.get(sandbox_id)
            request[SANDBOX].require_running()
        elif (scheme, secret) != ("Bearer", self._cloud.api_key) and not request.match_info.http_exception:
            raise Refusal("UNAUTHORIZED", "invalid API key")
        return await handler(request)
