"""Reaching the engine that the `docker` command would, and saying what to do when that fails."""

import contextlib
import netrc  # noqa: F401  requests would import it on a background thread, which is unsafe while the program forks.
import os
from collections.abc import Iterator
from typing import Any

from fleet_rlm.errors import ConfigurationError, SandboxError

try:
    import docker
    from docker.errors import APIError, DockerException
except ImportError as error:
    raise ConfigurationError('The docker provider needs its extra. In a clone, run: pip install ".[docker]"') from error

_ANSWER_SECONDS = 10
# The names are Windows' errors for a named pipe.
_REMEDIES = {
    ("PermissionError", "Access is denied"): (
        "This user may not use the Docker engine at {}. Join the group `docker` (on Windows, `docker-users`) and log "
        "in again, or use a rootless engine."
    ),
    ("FileNotFoundError", "cannot find the file"): (
        "There is no Docker engine at {}. Install or start Docker Desktop, Docker Engine, Colima or Podman, or name "
        "yours with DOCKER_HOST or `docker context use`."
    ),
    ("refused",): "The Docker engine at {} is not running. Start it, and see that `docker info` answers.",
}


class Engine:
    """The engine of `DOCKER_HOST`, or else of the current context. A later change of those does not move it."""

    def __init__(self) -> None:
        try:
            self._options = docker.utils.kwargs_from_env()
            if not os.environ.get("DOCKER_HOST"):
                self._options |= docker.ContextAPI.kwargs_from_context()
        except Exception as error:  # The SDK raises a bare one for a damaged context.
            raise ConfigurationError(f"Docker's settings cannot be used: {error}") from error
        if "base_url" not in self._options:  # The SDK would go on to the default engine.
            raise ConfigurationError("The current Docker context does not exist. Choose one of `docker context ls`.")
        self.address: str = self._options["base_url"]

    @contextlib.contextmanager
    def client(self, failure: str, kind: type[SandboxError] = SandboxError, timeout: float = 60) -> Iterator[Any]:
        """The SDK's `APIClient`, whose errors become ours. Each use has its own, so threads and forks share nothing."""
        try:
            api = docker.APIClient(**self._options, timeout=_ANSWER_SECONDS, use_ssh_client=True)
        except (DockerException, OSError, ValueError) as error:
            raise self._unreachable(error) from error
        with api:
            api.timeout = timeout
            try:
                yield api
            except APIError as error:
                raise kind(f"{failure}: {error.explanation or error}") from error
            except DockerException as error:
                raise kind(f"{failure}: {error}") from error
            except Exception as error:
                # A broken connection comes as an error of requests, urllib3 or pywin32.
                if isinstance(error, OSError) or type(error).__module__.startswith(("urllib3", "pywintypes")):
                    raise self._unreachable(error) from error
                raise

    def _unreachable(self, error: Exception) -> SandboxError:
        """The SDK keeps only the text of the cause."""
        for signs, remedy in _REMEDIES.items():
            if any(sign in str(error) for sign in signs):
                return SandboxError(remedy.format(self.address))
        return SandboxError(f"The Docker engine at {self.address} does not answer. Try `docker info`. ({error})")


@contextlib.contextmanager
def status_ignored(status: int) -> Iterator[None]:
    """Suppresses the engine's answer of this HTTP status."""
    try:
        yield
    except APIError as error:
        if error.status_code != status:
            raise
