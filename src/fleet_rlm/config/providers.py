"""Which provider runs the code, and what each one needs."""

import os
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from fleet_rlm.config.concern import Concern, Key, Url, variable
from fleet_rlm.config.refusal import refusal
from fleet_rlm.config.saved import SavedKey
from fleet_rlm.config.storage import HomeSettings
from fleet_rlm.providers.registry import is_provider_name, provider_choices

_ON_DAYTONA = ("daytona", "daytona-v0")


def _registered(name: str) -> str:
    if not is_provider_name(name):
        *others, last = provider_choices()
        raise ValueError(f"Input should be {', '.join(map(repr, others))} or {last!r}")
    return name


class DeploymentSettings(Concern):
    """Whether this is production, where the defaults are stricter."""

    app_env: Annotated[str, StringConstraints(to_lower=True)] = variable("APP_ENV", default="local")


class ProviderSettings(Concern):
    """The provider that is asked for."""

    provider: Annotated[str, AfterValidator(_registered)] = variable("FLEET_RLM_PROVIDER", default="auto")


class OfflineSettings(HomeSettings):
    """What the offline provider needs."""

    allow_unconfined: bool = variable("FLEET_RLM_ALLOW_UNCONFINED", default=False)


class DaytonaSettings(DeploymentSettings, ProviderSettings):
    """What the Daytona providers need. These also decide what `auto` means."""

    daytona_api_key: Key | None = variable("DAYTONA_API_KEY")
    daytona_api_url: Url | None = variable("DAYTONA_API_URL")
    daytona_v2_api_url: Url | None = variable("DAYTONA_V2_API_URL")
    daytona_target: str | None = variable("DAYTONA_TARGET")

    def key(self) -> str:
        """The API key, for a provider that cannot do without it."""
        if not self.daytona_api_key:
            raise refusal(f"The provider {self.provider} needs DAYTONA_API_KEY, in the environment or .env.")
        address = self._address()
        if address and isinstance(self.daytona_api_key, SavedKey) and not self.daytona_api_key.is_for(address):
            raise refusal(
                "The saved Daytona key is not sent to the Daytona address that the environment or .env sets. "
                "Remove that address, or set a key beside it."
            )
        return self.daytona_api_key.get_secret_value()

    def _address(self) -> str | None:
        if self.provider == "daytona-v0" or (self.provider == "auto" and self.daytona_api_url):
            return self.daytona_api_url or os.environ.get("DAYTONA_V0_API_URL")
        return self.daytona_v2_api_url

    def resolve_provider(self) -> str:
        """The provider to use, with `auto` decided."""
        if self.provider == "auto":
            if self.daytona_api_key:
                return "daytona-v0" if self.daytona_api_url else "daytona"
            if self.app_env == "production":
                raise refusal(
                    "APP_ENV is production and DAYTONA_API_KEY is not set. "
                    "Set it, or run code on this machine with FLEET_RLM_PROVIDER=offline."
                )
            return "offline"
        if self.provider in _ON_DAYTONA:
            self.key()
        if self.provider == "daytona" and self.daytona_api_url and not self.daytona_v2_api_url:
            raise refusal(
                "The provider daytona ignores DAYTONA_API_URL and would send your key and code to Daytona's cloud. "
                "Use the provider daytona-v0, or unset DAYTONA_API_URL."
            )
        return self.provider


def asked_provider(name: str | None) -> str:
    """The provider of that name; for `auto` or none, what `FLEET_RLM_PROVIDER` says."""
    return ProviderSettings.load(provider=None if name == "auto" else name).provider


def resolve_provider(name: str | None) -> str:
    """The provider to use. Where another is asked for by name, Daytona's settings are not looked at."""
    asked = asked_provider(name)
    if asked == "auto" or asked in _ON_DAYTONA:
        return DaytonaSettings.load(provider=asked).resolve_provider()
    return asked
