"""A `SandboxSpec` as a request to create a sandbox. What this API cannot do is refused, not rounded or dropped."""

import math
import uuid
from typing import Any

from daytona_api_client_async import CreateBuildInfo, CreateSandbox

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.providers.daytona.specs import dockerfile, ranges_and_domains
from fleet_rlm.providers.daytona.v0 import replies
from fleet_rlm.sandbox.labels import owner_labels
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, SnapshotRecipe
from fleet_rlm.sandbox.spec import SandboxSpec

_MAX_RANGES = 10


def minutes(seconds: int) -> int:
    """Rounded up, since 0 would mean "never"."""
    return math.ceil(seconds / 60)


def creation(spec: SandboxSpec, target: str | None) -> CreateSandbox:
    """The request's body, under a new name."""
    resources = _resources(spec)
    image = spec.image or (DEFAULT_BASE_IMAGE if resources else None)
    return CreateSandbox(
        name=f"fleet-rlm-{uuid.uuid4().hex}",  # names are unique, so a request that is repeated makes one sandbox
        snapshot=spec.snapshot,
        build_info=CreateBuildInfo(dockerfile_content=dockerfile(SnapshotRecipe("", spec.packages, image)))
        if image
        else None,
        env=spec.env,
        labels={**spec.labels, **owner_labels()},
        target=target,
        public=False,
        spot=None,  # the model would send false, and the API may reject this field where there is no GPU
        kvm=None,
        auto_stop_interval=minutes(spec.lease_seconds),
        auto_delete_interval=0,  # as soon as it stops
        **resources,
        **_network(spec.network),
    )


def refuse_domains(asked: CreateSandbox) -> None:
    """For a self-hosted server, whose API stores and echoes a list of domains that its runner never reads."""
    if asked.domain_allow_list:
        raise ConfigurationError(
            "Self-hosted Daytona accepts domains in SandboxSpec.network but leaves the network open. "
            "Give IPv4 ranges, or network=False."
        )


def require_network_policy(asked: CreateSandbox, made: replies.Sandbox) -> None:
    """A server drops the fields that are newer than it is. An echo shows that it knows them, and nothing more."""
    for field in "network_block_all", "network_allow_list", "domain_allow_list":
        if getattr(asked, field) and not (getattr(made, field) or made.network_block_all):
            raise ConfigurationError(f"This Daytona server did not apply SandboxSpec.network: it ignored {field}.")


def _resources(spec: SandboxSpec) -> dict[str, Any]:
    resources = {}
    for field, name, unit in ("cpu", "cpu", 1), ("memory_mib", "memory", 1024), ("disk_mib", "disk", 1024):
        if amount := getattr(spec, field):
            if spec.snapshot:
                raise ConfigurationError(f"On daytona-v0 a snapshot fixes its resources. Give {field} with an image.")
            if amount % unit:
                raise ConfigurationError(
                    f"daytona-v0 counts whole cores and GiB, so {field} must be a multiple of {unit}, not {amount:g}."
                )
            resources[name] = int(amount // unit)
    return resources


def _network(network: bool | tuple[str, ...] | None) -> dict[str, Any]:
    """Left out, the policy is the platform's default."""
    if network is None:
        return {}
    if isinstance(network, bool) or not network:
        return {"network_block_all": not network}
    ranges, domains = ranges_and_domains(network)
    if ranges and domains:
        raise ConfigurationError("On daytona-v0 network holds either ranges or domains, not both.")
    if len(ranges) > _MAX_RANGES:
        raise ConfigurationError(f"On daytona-v0 network holds at most {_MAX_RANGES} ranges.")
    return {"network_allow_list" if ranges else "domain_allow_list": ",".join(ranges or domains)}
