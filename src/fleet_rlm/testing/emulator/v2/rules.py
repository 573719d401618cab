"""What the SDK's models say in prose about a sandbox's settings, and so do not check."""

import ipaddress
import re

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.wire import Json, require_supported, turned_on

_RESOURCES = ("cpu", "cores_max", "memory_mib", "memory_max_mib", "disk_mib", "disk_max_mib")
_SUPPORTED = (
    *_RESOURCES,
    *("image", "name", "env", "labels", "lifecycle_policy", "network_policy", "region_id", "volumes"),
    *("idempotency_key", "wait_seconds", "create_timeout_seconds"),
)
_ALLOWED_DAYTONA_NAMES = ("DAYTONA_API_URL", "DAYTONA_OTEL_ENDPOINT", "DAYTONA_DOCKER_START")
_SYSTEM_PATH = re.compile(r"/($|(bin|boot|dev|etc|lib|lib32|lib64|mnt/scratch|overlay|proc|sbin|sys|usr)(/|$))")
_DOMAIN = re.compile(r"(\*\.)?([a-z0-9]([a-z0-9-]*[a-z0-9])?\.)+[a-z0-9]([a-z0-9-]*[a-z0-9])?\.?", re.IGNORECASE)


def check_create(body: Json) -> None:
    """Refuse a new sandbox's settings where Daytona would."""
    require_supported(turned_on(body), _SUPPORTED)
    for name in _RESOURCES:
        if body.get(name, 1) <= 0:
            raise Refusal("BAD_REQUEST", f"{name} must be positive")
    for name in body.get("env", {}):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise Refusal("BAD_REQUEST", f"env name {name!r} is not an identifier")
        if name.startswith("DAYTONA_") and name not in _ALLOWED_DAYTONA_NAMES:
            raise Refusal("BAD_REQUEST", f"env name {name} is reserved")
    for mount in body.get("volumes", []):
        require_supported(turned_on(mount), ("volume", "mount_path"))
        path = mount["mount_path"]
        if not path.startswith("/") or ".." in path.split("/") or _SYSTEM_PATH.match(path):
            raise Refusal("BAD_REQUEST", f"a volume cannot be mounted at {path}")
    check_lifecycle(body.get("lifecycle_policy", {}))
    _check_network(body.get("network_policy", {}))


def check_lifecycle(policy: Json) -> None:
    """Refuse a policy that does more than delete the sandbox when its lease ends."""
    given = (key for key, value in policy.items() if value not in (None, False, -1))
    require_supported(given, ("timeout_seconds", "on_timeout"))
    if (action := policy.get("on_timeout") or "delete") != "delete":
        raise Refusal("BAD_REQUEST", f"on_timeout={action} needs a persistent sandbox")


def _check_network(policy: Json) -> None:
    domains, ranges = policy.get("allow_domains"), policy.get("allow_cidrs") or []
    if domains is not None and policy.get("block_all") is False:
        raise Refusal("NETWORK_POLICY_DOMAINS_REQUIRE_BLOCK_ALL", "allow_domains needs block_all")
    if ranges and domains is None and not policy.get("block_all"):
        raise Refusal("BAD_REQUEST", "allow_cidrs needs block_all or allow_domains")
    for domain in domains or []:
        if not _DOMAIN.fullmatch(domain):
            raise Refusal("BAD_REQUEST", f"allow_domains: {domain!r} is not a host name")
    for cidr in ranges:
        try:
            ipaddress.IPv4Network(cidr)
        except ValueError as error:
            raise Refusal("BAD_REQUEST", f"allow_cidrs: {error}") from None
