"""What both of Daytona's APIs make of a `SandboxSpec`."""

import ipaddress

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.sandbox.spec import SandboxSpec


def refuse_file_size(spec: SandboxSpec) -> None:
    if spec.file_size_mib:
        raise ConfigurationError("Daytona cannot limit one file's size (file_size_mib). Use disk_mib for the disk.")


def ranges_and_domains(allowed: tuple[str, ...]) -> tuple[list[str], list[str]]:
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
