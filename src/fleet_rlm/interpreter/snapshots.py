"""Listing, building and deleting snapshots, on any provider."""

import re
from collections.abc import Callable, Sequence

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.interpreter.runtime import choose_provider
from fleet_rlm.sandbox.provider import Provider, with_snapshots
from fleet_rlm.sandbox.snapshots import SnapshotInfo, SnapshotRecipe, content_name, default_recipe, without_colours
from fleet_rlm.threads import async_twin


def list_snapshots(*, provider: str | Provider = "auto") -> list[SnapshotInfo]:
    """The provider's snapshots, in whatever state, sorted by name."""
    return sorted(with_snapshots(choose_provider(provider)).list_snapshots(), key=lambda snapshot: snapshot.name)


def get_snapshot(name: str, *, provider: str | Provider = "auto") -> SnapshotInfo | None:
    """The snapshot of that name, in whatever state."""
    return with_snapshots(choose_provider(provider)).find_snapshot(_checked(name))


def resolve_snapshot(name: str | None = None, *, provider: str | Provider = "auto") -> str | None:
    """The name for `SandboxSpec(snapshot=...)` if that snapshot, or else the default one, is ready."""
    found = get_snapshot(default_recipe().name if name is None else name, provider=provider)
    return found.name if found and found.state == "ready" else None


def build_snapshot(
    name: str | None = None,
    *,
    packages: Sequence[str] | None = None,
    base_image: str | None = None,
    on_log: Callable[[str], object] | None = None,
    timeout: float = 1800,
    provider: str | Provider = "auto",
) -> SnapshotInfo:
    """Build a snapshot with these pip packages, or the default ones, unless one of that name is ready.

    With no name it is named by its content. `on_log` gets each line of the build, on the calling thread. One that
    failed is built afresh. A failed build raises `ImageError`.
    """
    if isinstance(packages, str):
        raise ConfigurationError("packages must be a list of requirements.")
    packages = default_recipe().packages if packages is None else tuple(packages)
    for package in packages:
        if not isinstance(package, str) or package.strip()[:1] in ("", "-") or not package.isprintable():
            raise ConfigurationError(f"A package is a requirement such as numpy>=2, never an option: not {package!r}.")
    if not timeout > 0:
        raise ConfigurationError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    recipe = SnapshotRecipe(
        content_name(packages, base_image) if name is None else _checked(name), packages, base_image
    )

    def log(line: str) -> None:
        if on_log:
            on_log(without_colours(line))

    chosen = with_snapshots(choose_provider(provider))
    if (found := chosen.find_snapshot(recipe.name)) and found.state == "ready":
        log(f"{recipe.name} is already built. To build it afresh, delete it first.")
    return chosen.build_snapshot(recipe, log, timeout)


def delete_snapshot(name: str, *, provider: str | Provider = "auto") -> None:
    """Remove a snapshot. Raises `ImageError` if there is none of that name."""
    with_snapshots(choose_provider(provider)).delete_snapshot(_checked(name))


alist_snapshots = async_twin(list_snapshots)
aget_snapshot = async_twin(get_snapshot)
aresolve_snapshot = async_twin(resolve_snapshot)
abuild_snapshot = async_twin(build_snapshot)
adelete_snapshot = async_twin(delete_snapshot)


def _checked(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:+/-]*", name):
        raise ConfigurationError(f"A snapshot's name is made of letters, digits and '._:+/-', not {name!r}.")
    return name
