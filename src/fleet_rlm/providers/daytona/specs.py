"""What both of Daytona's APIs make of a `SandboxSpec` and a `SnapshotRecipe`."""

import ipaddress
import json
import re

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, SnapshotRecipe


def ranges_and_domains(allowed: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Split an allow-list into CIDR ranges and domains."""
    ranges, domains = [], []
    for entry in allowed:
        try:
            addresses = ipaddress.ip_network(entry, strict=False)
        except ValueError:
            domains.append(entry)
            continue
        if addresses.version != 4:
            raise ConfigurationError(f"On Daytona the ranges in network must be IPv4, not {entry}.")
        ranges.append(str(addresses))
    return ranges, domains


def dockerfile(recipe: SnapshotRecipe) -> str:
    """The recipe as both of Daytona's APIs take it."""
    base_image = recipe.base_image or DEFAULT_BASE_IMAGE
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:/@-]*", base_image):
        raise ConfigurationError(f"base_image must be a registry reference such as python:3.12, not {base_image!r}.")
    # No shell reads the JSON form, and pip reads nothing after "--" as an option.
    install = ["python3", "-m", "pip", "install", "--no-cache-dir", "--", *recipe.packages]
    return f"FROM {base_image}\n" + (f"RUN {json.dumps(install)}\n" if recipe.packages else "")
