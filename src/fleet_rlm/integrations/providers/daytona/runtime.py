"""Choosing a provider, and making sandboxes on it."""

import functools
import sys

from fleet_rlm.config import Settings, load_settings
from fleet_rlm.errors import ConfigurationError
from fleet_rlm.sandbox.provider import Provider


def choose_provider(name: str | None = None, *, allow_unconfined: bool = False) -> Provider:
    """The provider of that name; for `auto` or none, the one that the settings select."""
    settings = load_settings(provider=None if name == "auto" else name, allow_unconfined=allow_unconfined or None)
    chosen = settings.resolve_provider()
    if chosen == "offline":
        if settings.provider == "auto":
            _announce_offline()
        from fleet_rlm.integrations.providers.offline.provider import OfflineProvider

        return OfflineProvider(allow_unconfined=settings.allow_unconfined)
    if chosen == "daytona":
        return _daytona(settings)
    raise ConfigurationError("DAYTONA_API_URL selects Daytona's 0.x API, which is not supported.")


def _daytona(settings: Settings) -> Provider:
    # Imported here: the SDK takes a second to load, and offline runs do not need it.
    from fleet_rlm.integrations.providers.daytona import interpreter
    from fleet_rlm.integrations.providers.daytona.v2 import DaytonaProvider

    assert settings.daytona_api_key
    return DaytonaProvider(
        client_class=interpreter.AsyncDaytona,
        api_key=settings.daytona_api_key.get_secret_value(),
        api_url=settings.daytona_v2_api_url,
        region=settings.daytona_target,
    )


@functools.cache
def _announce_offline() -> None:
    print("fleet-rlm: DAYTONA_API_KEY is not set, so code runs in an offline sandbox on this machine.", file=sys.stderr)
