"""Every provider, by name. To add one, give it a folder beside this file and a line here.

Other packages add theirs as entry points of the group `fleet_rlm.providers`, which cannot replace one of ours.

Settings and the command line read the names, so this file imports nothing of ours, and a provider is loaded only when
it is used: Daytona's SDK takes a second.
"""

from pkgutil import resolve_name
from typing import Any

PROVIDERS = {
    "daytona": "fleet_rlm.providers.daytona.v2.provider:DaytonaProvider",
    "daytona-v0": "fleet_rlm.providers.daytona.v0.provider:DaytonaV0Provider",
    "docker": "fleet_rlm.providers.docker.provider:DockerProvider",
    "offline": "fleet_rlm.providers.offline.provider:OfflineProvider",
}


def _installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {each.name: f"{each.module}:{each.attr or ''}" for each in entry_points(group="fleet_rlm.providers")}


def provider_choices() -> list[str]:
    """The names that `provider=`, `--provider` and `FLEET_RLM_PROVIDER` take."""
    return ["auto", *PROVIDERS, *sorted(_installed().keys() - {"auto", *PROVIDERS})]


def is_provider_name(name: object) -> bool:
    """Installed packages are searched only for a name that is not ours."""
    return name in ("auto", *PROVIDERS) or name in provider_choices()


def provider_class(name: str) -> Any:
    """The subclass of `sandbox.provider.Provider` that has this name."""
    return resolve_name(PROVIDERS.get(name) or _installed()[name])
