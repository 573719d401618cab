"""What `auto` means on this machine."""

import functools
import tempfile
from importlib.util import find_spec
from pathlib import Path

from fleet_rlm.config.providers import OfflineSettings, asked_provider, resolve_provider
from fleet_rlm.errors import ConfigurationError, ConfinementError, SandboxError
from fleet_rlm.providers.offline import launch
from fleet_rlm.providers.registry import provider_class


def provider_name(name: str | None, *, allow_unconfined: bool = False) -> str:
    """The provider to use. Where neither `offline` nor Docker can serve, the error of `offline` names all the ways."""
    asked = asked_provider(name)
    chosen = resolve_provider(asked)
    if asked != "auto" or chosen != "offline" or not find_spec("docker"):
        return chosen
    if _offline_starts(OfflineSettings.load(allow_unconfined=allow_unconfined or None).allow_unconfined):
        return chosen
    try:
        provider_class("docker")().check()
    except (ConfigurationError, SandboxError):
        return chosen
    return "docker"


@functools.cache
def _offline_starts(allow_unconfined: bool) -> bool:
    """Only a real start can tell: a system may have all that the jail needs, and yet refuse it."""
    try:
        with tempfile.TemporaryDirectory(prefix="fleet-rlm-") as folder:
            launch.spawn(None, folder=Path(folder), env={}, allow_unconfined=allow_unconfined, namespaces=True).kill()
    except (SandboxError, OSError) as error:
        return not isinstance(error, ConfinementError)  # The start that follows reports any other.
    return True
