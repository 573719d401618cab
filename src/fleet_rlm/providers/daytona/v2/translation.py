"""The one place where the SDK's errors become ours."""

import contextlib
import ssl
from collections.abc import Iterator

import httpx
from daytona.v2 import errors as sdk

from fleet_rlm.errors import (
    AuthenticationError,
    ConfigurationError,
    ImageError,
    QuotaError,
    SandboxError,
    SandboxLost,
)
from fleet_rlm.providers.daytona.retries import Unavailable

try:
    # Only this private function sees the Retry-After header.
    from daytona.v2._read_retry import retry_after_seconds
except ImportError:

    def retry_after_seconds(error: sdk.DaytonaError) -> float:
        return (error.retry_after_ms or 0) / 1000 or error.retry_after_seconds or 0


_MESSAGE_CHARACTERS = 2000
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol)
_GONE = (sdk.NotFoundError, sdk.GoneError, sdk.SandboxNotRunningError)


class ImageAbsent(ImageError):
    """The image is not registered, or not ready."""


class ProxyRefusal(Unavailable):
    """The proxy did not take the sandbox's token."""


@contextlib.contextmanager
def translated(api_key: str, sandbox_id: str = "") -> Iterator[None]:
    """Translate what the SDK raises. Give `sandbox_id` where "not found" means that this sandbox is gone."""
    try:
        yield
    except sdk.DaytonaError as error:
        error.message = error.message.replace(api_key.strip(), "<key>")[:_MESSAGE_CHARACTERS]
        error.args = (error.message,)  # a traceback shows the cause too
        raise _translate(error, sandbox_id) from error
    except ssl.SSLError as error:  # httpx lets these through when a connection breaks
        raise Unavailable(f"The connection to Daytona broke: {error}", "cut") from error
    except httpx.InvalidURL as error:
        raise ConfigurationError(f"DAYTONA_V2_API_URL is not a valid address: {error}") from error
    except (SandboxError, ConfigurationError):
        raise
    except Exception as error:
        raise SandboxError(f"A call to Daytona failed: {type(error).__name__}: {error}") from error


def _translate(error: sdk.DaytonaError, sandbox_id: str) -> Exception:
    status, code = error.status_code, error.code or ""
    said = f"{error.message} ({' '.join(str(part) for part in (status, code) if part)})"
    if isinstance(error, sdk.ConnectionError):
        return _connection_failure(error)
    if isinstance(error, sdk.ClientTimeoutError):
        return Unavailable("Daytona did not answer in time", "unanswered")
    if isinstance(error, sdk.LimitExceededError) or code == "LIMIT_EXCEEDED" or status == 402:
        return QuotaError(f"The Daytona account is at its limit: {said}")
    if status == 429:
        return Unavailable(f"Daytona is limiting requests: {said}", "throttled", retry_after_seconds(error))
    # An error without a status came inside a stream.
    if status is None or status == 408 or (status >= 500 and status != 501) or code.endswith("_IN_PROGRESS"):
        return Unavailable(f"Daytona keeps failing: {said}", "server", retry_after_seconds(error))
    # The proxy sees a token, not the key. The token may have expired while the API could not give another.
    if status in (400, 401) and error.source == "DAYTONA_PROXY":
        return ProxyRefusal(f"Daytona's proxy keeps refusing: {said}")
    if isinstance(error, sdk.FileNotFoundError | sdk.FileAccessDeniedError):
        return SandboxError(f"A file in the sandbox is out of reach: {said}")
    if status == 401:
        return AuthenticationError(f"Daytona refused the key in DAYTONA_API_KEY: {said}")
    if status == 403:
        return AuthenticationError(f"The key in DAYTONA_API_KEY is not allowed to do this: {said}")
    if code in ("IMAGE_NOT_FOUND", "IMAGE_NOT_READY", "IMAGE_BUILD_FAILED"):
        return ImageAbsent(f"Daytona cannot use the snapshot: {said}")
    if "IMAGE_" in code and code != "IMAGE_NAME_RESERVED":
        return ImageError(f"Daytona cannot use the snapshot: {said}")
    if sandbox_id and isinstance(error, _GONE):
        return SandboxLost(f"The sandbox is gone: {sandbox_id} was stopped or deleted, or its lease ended. {said}")
    if isinstance(error, sdk.SandboxTerminalStateError):
        return SandboxError(f"The sandbox did not start: {error.message}")
    if not sandbox_id and status in (400, 422):
        return ConfigurationError(f"Daytona refused the settings: {said}")
    return SandboxError(f"Daytona refused the request: {said}")


def _connection_failure(error: BaseException) -> Unavailable:
    while isinstance(error.__cause__, sdk.DaytonaError | httpx.HTTPError):
        error = error.__cause__
    if isinstance(error, _UNSENT):
        return Unavailable(f"Daytona cannot be reached at {error.request.url.copy_with(query=None)}: {error}", "unsent")
    return Unavailable(f"The connection to Daytona broke: {str(error) or type(error).__name__}", "cut")
