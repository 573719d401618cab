"""The SDK's generated async clients, on one HTTP session that reaches one deployment.

`AsyncDaytona`, which wraps them, is left out. It reads `.env` files that can turn on telemetry, sends the key to any
address that a reply names, and requires fields in replies that the last self-hosted release does not send.
"""

import contextlib
import copy
import importlib.metadata
import urllib.request
from collections.abc import AsyncIterator, Awaitable
from typing import TypeVar

import aiohttp
from daytona_api_client_async import ApiClient, Configuration, SandboxApi, SnapshotsApi, VolumesApi
from pydantic import BaseModel, ValidationError
from yarl import URL

from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.providers.daytona.v0.translation import Refused, refusal, translated

_CLOUD_URL = "https://app.daytona.io/api"
_MAX_REPLY_BYTES = 32 * 2**20
_SECURE = ("https", "wss")
_SDK_VERSION = importlib.metadata.version("daytona-sdk")

Request = Awaitable[aiohttp.ClientResponse]
"""From one of the SDK's `..._without_preload_content` methods, which leave the reply to us."""
Reply = TypeVar("Reply", bound=BaseModel)


class Client:
    """Its methods take a `Request`, and raise only our errors."""

    def __init__(self, api_key: str, api_url: str | None) -> None:
        self._api_key = api_key.strip()
        url = self._api_url = (api_url or _CLOUD_URL).rstrip("/")
        self._api = ApiClient(Configuration(host=url))
        with translated():
            self._proxy = _http_proxy(URL(url))
        self.sandboxes = SandboxApi(self._api)
        self.snapshots = SnapshotsApi(self._api)
        self.volumes = VolumesApi(self._api)
        self._http: aiohttp.ClientSession | None = None

    @property
    def http(self) -> aiohttp.ClientSession:
        """Opened on first use, so that a client whose start was cancelled has nothing to close."""
        self._http = self._http or self._open()
        return self._http

    def _open(self) -> aiohttp.ClientSession:
        # No limit: a stream or a write must never wait for a connection.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=30, ssl=self._api.rest_client.ssl_context)
        return aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),  # each caller sets its own
            middlewares=[self._guard],
            proxy=self._proxy,
        )

    def at(self, url: str) -> ApiClient:
        """For the APIs of a sandbox's toolbox."""
        api = copy.copy(self._api)
        api.configuration = Configuration(host=url)
        return api

    @contextlib.asynccontextmanager
    async def stream(self, request: Request) -> AsyncIterator[aiohttp.StreamReader]:
        """The reply's body as it arrives."""
        self._api.rest_client.pool_manager = self.http
        with translated():
            async with await request as response:
                if response.status >= 400:
                    body = (await _read(response.content)).decode(errors="replace")
                    raise refusal(response.status, body.replace(self._api_key, "<key>"), response.headers)
                yield response.content

    async def send(self, request: Request) -> bytes:
        """The reply's whole body, up to a limit."""
        async with self.stream(request) as content:
            return await _read(content)

    async def fetch(self, model: type[Reply], request: Request) -> Reply:
        """The reply as this model."""
        try:
            return model.model_validate_json(await self.send(request))
        except ValidationError as error:
            problem = error.errors()[0]
            raise SandboxError(
                f"This is not a reply of Daytona's 0.x API ({' '.join([*map(str, problem['loc']), problem['msg']])}). "
                "Check DAYTONA_API_URL, which usually ends with /api."
            ) from None

    async def close(self) -> None:
        await self.http.close()

    async def _guard(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        """Every request passes here before it connects, WebSockets included."""
        if not _belongs_to(request.url, self._api_url):
            raise ConfigurationError(
                f"Daytona points to {request.url.origin()}, which is outside DAYTONA_API_URL. Nothing was sent there. "
                "A proxy must use HTTPS if the API does, and if self-hosted be on the API's host or a subdomain."
            )
        request.headers["Authorization"] = f"Bearer {self._api_key}"
        request.headers["X-Daytona-SDK-Version"] = _SDK_VERSION  # or a log does not tell stdout from stderr
        response = await send(request)
        if 300 <= response.status < 400:  # code in a sandbox could answer so, and be sent the key
            response.close()
            raise Refused(response.status, f"it redirects to {response.headers.get('Location')!r:.200}, not followed")
        return response


def is_cloud(api_url: str | None) -> bool:
    """Whether this is Daytona's own service, whose address its docs tell people to set although it is the default."""
    with translated():
        given, cloud = URL(api_url or _CLOUD_URL), URL(_CLOUD_URL)
    return (given.scheme, given.host, given.port) == (cloud.scheme, cloud.host, cloud.port)


def _http_proxy(url: URL) -> str | None:
    """Looked up once. Left to aiohttp, it would cost a trip to another thread at every request."""
    proxy = None if urllib.request.proxy_bypass(url.host or "") else urllib.request.getproxies().get(url.scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _belongs_to(url: URL, api_url: str) -> bool:
    """Daytona serves toolboxes and build logs from a proxy, by default at `proxy.<the API's host>` on any port.

    In the cloud each region has its own, which can be on any host.
    """
    api = URL(api_url)
    downgraded = api.scheme in _SECURE and url.scheme not in _SECURE
    return not downgraded and (f".{url.host}".endswith(f".{api.host}") or is_cloud(api_url))


async def _read(content: aiohttp.StreamReader) -> bytes:
    body = bytearray()
    async for chunk in content.iter_any():
        body += chunk
        if len(body) > _MAX_REPLY_BYTES:
            raise SandboxError(f"Daytona sent a reply of more than {_MAX_REPLY_BYTES:,} bytes.")
    return bytes(body)
