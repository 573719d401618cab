"""Who is calling. That comes from the token alone."""

import hmac
import ipaddress
import re
from dataclasses import dataclass, field
from typing import Any

import jwt
from fastapi import WebSocket
from starlette.requests import HTTPConnection

from fleet_rlm.hosts import is_legible
from fleet_rlm.server.config import ServerRuntimeConfig
from fleet_rlm.server.errors import ApiError
from fleet_rlm.server.jwks import SigningKeys

SUBPROTOCOL = "fleet-rlm"
_CLOCK_SKEW_SECONDS = 30
_NAME_CHARACTERS = 255


@dataclass(frozen=True)
class Identity:
    """A user of a tenant."""

    tenant: str
    user: str
    expires: float | None = field(default=None, compare=False)
    """When the token stops being accepted, in seconds since 1970."""


LOCAL_USER = Identity("local", "local")


class Authenticator:
    """The checks that requests and sockets share. Each raises `ApiError`."""

    def __init__(self, config: ServerRuntimeConfig) -> None:
        self._config = config
        self._keys = SigningKeys(config.jwks_url) if config.jwks_url else None

    def check_address(self, connection: HTTPConnection) -> None:
        """Refuse another site's page, and a name that another site has pointed at this server."""
        config, host = self._config, connection.headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host).strip("[]")
        known = {"localhost", config.host.lower(), *config.allowed_hosts}
        if not (known & {name, host, "*"} or _is_address(name)):
            raise ApiError(403, "forbidden_host", f"The host {name!r} is not in FLEET_RLM_ALLOWED_HOSTS.")
        origin = connection.headers.get("origin")
        allowed = {f"http://{host}", f"https://{host}", *config.allowed_origins}
        if origin is not None and not allowed & {origin.lower(), "*"}:
            raise ApiError(403, "forbidden_origin", f"The origin {origin!r} is not in FLEET_RLM_ALLOWED_ORIGINS.")

    async def identify(self, connection: HTTPConnection) -> Identity:
        """Whose token the connection carries."""
        config, token = self._config, _token(connection)
        if not config.is_shared:
            if not hmac.compare_digest(token.encode(), config.token.get_secret_value().encode()):
                raise _refused(
                    "That token was not accepted. Open the link that the server printed at its latest start."
                )
            return LOCAL_USER
        try:
            claims = await self._claims(token)
        except jwt.PyJWTError as error:
            raise _refused(f"That token was not accepted: {error}") from None
        tenant, user = names = claims.get(config.jwt_tenant_claim, "default"), claims["sub"]
        if not all(isinstance(name, str) and is_legible(name) and 0 < len(name) <= _NAME_CHARACTERS for name in names):
            raise _refused(f"The token's sub and {config.jwt_tenant_claim} must be short text.")
        return Identity(tenant, user, int(claims["exp"]) + _CLOCK_SKEW_SECONDS)

    async def _claims(self, token: str) -> dict[str, Any]:
        config = self._config
        key: jwt.PyJWK | str
        if self._keys:
            key = await self._keys.find(jwt.get_unverified_header(token).get("kid"))
            algorithm = key.algorithm_name
        else:
            assert config.jwt_secret
            key, algorithm = config.jwt_secret.get_secret_value(), "HS256"
        return jwt.decode(
            token,
            key,
            [algorithm],
            options={"require": ["exp", "sub"]},
            audience=config.jwt_audience,
            issuer=config.jwt_issuer,
            leeway=_CLOCK_SKEW_SECONDS,
        )


async def authenticate_websocket(websocket: WebSocket) -> Identity | None:
    """Accept the socket and say whose it is, or close it with 1008 and return `None`."""
    authenticator: Authenticator = websocket.app.state.authenticator
    # Only an accepted socket can be given a close code.
    await websocket.accept(SUBPROTOCOL if SUBPROTOCOL in websocket.scope.get("subprotocols", ()) else None)
    try:
        authenticator.check_address(websocket)
        return await authenticator.identify(websocket)
    except ApiError as error:
        await websocket.close(1008 if error.status < 500 else 1013, error.code)
        return None


def _token(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    # A browser cannot set a WebSocket's headers, and a query string ends up in logs.
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith("bearer."):
            return str(protocol.removeprefix("bearer."))
    raise _refused("Send a token as `Authorization: Bearer TOKEN`.")


def _refused(message: str) -> ApiError:
    return ApiError(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
