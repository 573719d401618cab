"""What all stored formats share. `docs/architecture.md` lists them."""

from collections.abc import Mapping

from fleet_rlm.errors import ConfigurationError


def refuse_newer(stored: object, known: int, what: str) -> None:
    """Call it before anything else is read, as a newer format would look like damage."""
    version = stored.get("version") if isinstance(stored, Mapping) else None
    if isinstance(version, int) and version > known:
        raise ConfigurationError(f"{what} has format version {version}. Upgrade fleet-rlm to open it.")
