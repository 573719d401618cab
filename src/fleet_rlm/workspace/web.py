"""Fetching a public URL on a model's word, which must not reach this machine or its network."""

import asyncio
import gzip
import io
import ipaddress
import socket
import ssl
import zlib
from dataclasses import dataclass

import httpx

from fleet_rlm.threads import wait_for
from fleet_rlm.workspace.repos import without_credentials

MAX_BYTES = 32 * 2**20
MAX_SECONDS = 60.0
MAX_REDIRECTS = 5
_CONNECT_SECONDS = 10
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


@dataclass(frozen=True)
class Download:
    """A URL's content, decompressed."""

    content: bytes
    media_type: str


def is_public(address: str) -> bool:
    """Whether this IP address is on the internet, not on this machine or a private network."""
    ip = ipaddress.ip_address(address)
    # The other kinds of IPv6 address can stand for an IPv4 one, which may be private.
    native = isinstance(ip, ipaddress.IPv4Address) or (ip in _GLOBAL_UNICAST and not ip.sixtofour and not ip.teredo)
    return native and ip.is_global and not ip.is_multicast


async def resolve(host: str) -> list[str]:
    """Each address of the host, once."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def fetch(url: str) -> Download:
    """Download it, within the limits. An address that is not public, even after a redirect, is refused."""
    shown = without_credentials(url)
    try:
        headers, content = wait_for(_follow(httpx.URL(url), httpx.create_ssl_context()))
        if (encoding := headers.get("Content-Encoding", "identity").lower()) == "gzip":
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)
        elif encoding != "identity":
            raise OSError(f"its encoding, {encoding[:40]!r}, was not asked for")
        if len(content) > MAX_BYTES:
            raise OSError(f"it is larger than {MAX_BYTES:,} bytes")
    except TimeoutError:
        raise TimeoutError(f"{shown} was not fetched within {MAX_SECONDS:g} s.") from None
    except (OSError, EOFError, UnicodeError, zlib.error, httpx.HTTPError, httpx.InvalidURL) as error:
        kind = PermissionError if isinstance(error, PermissionError) else OSError
        raise kind(f"{shown} was not fetched: {str(error) or type(error).__name__}.") from error
    return Download(content, headers.get("Content-Type", "").partition(";")[0].strip().lower())


async def _follow(url: httpx.URL, tls: ssl.SSLContext) -> tuple[httpx.Headers, bytes]:
    async with asyncio.timeout(MAX_SECONDS):
        for _ in range(MAX_REDIRECTS + 1):
            addresses = await _addresses(url)
            for address in addresses:
                try:
                    response, content = await _get(url, address, tls)
                    break
                except (httpx.ConnectError, httpx.ConnectTimeout):
                    if address == addresses[-1]:
                        raise
            if response.is_success:
                return response.headers, content
            if not response.has_redirect_location:
                raise OSError(f"the server answered {response.status_code}")
            url = url.join(response.headers["Location"])
    raise OSError(f"it redirects more than {MAX_REDIRECTS} times")


async def _addresses(url: httpx.URL) -> list[str]:
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or not 0 <= (url.port or 0) < 2**16:
        raise PermissionError("only http and https addresses without a password can be loaded")
    addresses = await resolve(url.raw_host.decode())
    if not all(map(is_public, addresses)):
        raise PermissionError(f"{url.host} is not a public address")
    return addresses


async def _get(url: httpx.URL, address: str, tls: ssl.SSLContext) -> tuple[httpx.Response, bytes]:
    """It connects to the address that was checked: a second look-up, or a proxy's, could give another."""
    headers = {"Host": url.netloc.decode(), "Accept-Encoding": "gzip", "User-Agent": "fleet-rlm"}
    extensions = {"sni_hostname": url.raw_host.decode()}
    timeout = httpx.Timeout(None, connect=_CONNECT_SECONDS)
    content = bytearray()
    async with (
        httpx.AsyncClient(verify=tls, trust_env=False, timeout=timeout) as client,
        client.stream("GET", url.copy_with(host=address), headers=headers, extensions=extensions) as response,
    ):
        if response.is_success:
            async for piece in response.aiter_raw():  # httpx would decompress without a limit.
                content += piece
                if len(content) > MAX_BYTES:
                    raise OSError(f"it is larger than {MAX_BYTES:,} bytes")
    return response, bytes(content)
