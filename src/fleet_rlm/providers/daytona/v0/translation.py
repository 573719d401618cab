"""The one place where failed requests become our errors."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping

import aiohttp

from fleet_rlm.errors import AuthenticationError, ConfigurationError, QuotaError, SandboxError, SandboxLost
from fleet_rlm.providers.daytona.retries import Unavailable

FAILED_TO_START = "Sandbox failed to start"
_MESSAGE_CHARACTERS = 2000


class Refused(SandboxError):
    """A refusal whose meaning depends on the request. This API has no error codes, only statuses and prose."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"Daytona refused the request: {said}")
        self.status = status
        self.said = said


def refusal(status: int, body: str, headers: Mapping[str, str]) -> SandboxError:
    """Our error for a reply with this status."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        body = str(json.loads(body)["message"])
    said = f"{body[:_MESSAGE_CHARACTERS]} ({status})"
    if status == 429:
        return Unavailable(f"Daytona is limiting requests: {said}", "throttled", _retry_after(headers))
    if status == 408 or (status >= 500 and status != 501):
        return Unavailable(f"Daytona keeps failing: {said}", "server", _retry_after(headers))
    # These two come first: they quote a runner, whose disk quota is not the account's.
    if status == 400 and body.startswith(FAILED_TO_START):
        return Refused(status, said)
    if status == 400 and body.startswith('{"errors"'):
        return SandboxError(f"The sandbox could not store a file: {said}")
    if status == 402 or re.search(r"(limit|quota) exceeded|exceeds maximum allowed", said, re.IGNORECASE):
        return QuotaError(f"The Daytona account is at its limit: {said}")
    if status == 401:
        return AuthenticationError(f"Daytona refused the key in DAYTONA_API_KEY: {said}")
    if status == 403:
        return AuthenticationError(f"The key in DAYTONA_API_KEY is not allowed to do this: {said}")
    return Refused(status, said)


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Translate what aiohttp raises."""
    try:
        yield
    except (SandboxError, ConfigurationError, TimeoutError):
        raise
    except aiohttp.WSServerHandshakeError as error:  # its repr holds the request's headers, and so the key
        raise refusal(error.status, "the output stream was refused", error.headers or {}) from None
    except aiohttp.ClientConnectorError as error:
        raise Unavailable(f"Daytona cannot be reached: {error}", "unsent") from error
    except aiohttp.InvalidURL as error:
        raise ConfigurationError(f"DAYTONA_API_URL, or an address that it gave, is not valid: {error}") from error
    except (aiohttp.ClientError, ConnectionError) as error:
        raise Unavailable(f"The connection to Daytona broke: {str(error) or type(error).__name__}", "cut") from None
    except Exception as error:
        raise SandboxError(f"A call to Daytona failed: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress a `Refused` with one of these statuses."""
    try:
        yield
    except Refused as error:
        if error.status not in statuses:
            raise


@contextlib.contextmanager
def lost_if_absent(sandbox_id: str) -> Iterator[None]:
    """For requests that name a sandbox and nothing else that could be absent."""
    try:
        yield
    except Refused as error:
        if error.status != 404:
            raise
        raise gone(sandbox_id, error.said) from None


def gone(sandbox_id: str, said: str) -> SandboxLost:
    """The error for a sandbox that no longer runs."""
    return SandboxLost(f"The sandbox is gone: {sandbox_id} was stopped or deleted, or its lease expired. {said}")


def _retry_after(headers: Mapping[str, str]) -> float:
    """The header's name ends with that of the limit, as in `Retry-After-sandbox-create`."""
    waits = (value for name, value in headers.items() if name.lower().startswith("retry-after"))
    return max(map(float, filter(str.isdecimal, waits)), default=0)
