"""Every provider, by name. To add one, give it a folder beside this file and a line here.

Settings and the command line read the names, so this file imports nothing of ours, and a provider is loaded only when
it is used: Daytona's SDK takes a second.
"""

from pkgutil import resolve_name
from typing import Any

PROVIDERS = {
    "daytona": "fleet_rlm.providers.daytona.v2.provider:DaytonaProvider",
    "daytona-v0": "fleet_rlm.providers.daytona.v0.provider:DaytonaV0Provider",
    "offline": "fleet_rlm.providers.offline.provider:OfflineProvider",
}


def provider_choices() -> list[str]:
    """What `provider=`, `--provider` and `FLEET_RLM_PROVIDER` take."""
    return ["auto", *PROVIDERS]


def provider_class(name: str) -> Any:
    """The subclass of `sandbox.provider.Provider` that has this name."""
    return resolve_name(PROVIDERS[name])
