"""Sandboxes, volumes and snapshots on one deployment."""

import contextlib
import os
from typing import Self

from fleet_rlm.config.providers import DaytonaSettings
from fleet_rlm.errors import AuthenticationError
from fleet_rlm.providers.daytona.provider import BaseDaytonaProvider, blocking
from fleet_rlm.providers.daytona.retries import Patience
from fleet_rlm.providers.daytona.v0 import sandboxes, snapshots, volumes
from fleet_rlm.providers.daytona.v0.client import Client, is_cloud
from fleet_rlm.providers.daytona.v0.machine import V0Machine
from fleet_rlm.providers.daytona.v0.specs import creation, refuse_domains
from fleet_rlm.providers.sizing import whole_gib
from fleet_rlm.sandbox.provider import Sandbox, SandboxRequest
from fleet_rlm.sandbox.snapshots import DEFAULT_BASE_IMAGE, default_recipe
from fleet_rlm.sandbox.spec import SandboxSpec
from fleet_rlm.threads import wait_for

_MOST_MEMORY_MIB, _MOST_DISK_MIB = 8192, 10240


class DaytonaV0Provider(BaseDaytonaProvider[Client]):
    """Self-hosted Daytona, or the older platform."""

    name = "daytona-v0"
    list_sandboxes = blocking(sandboxes.list_ours)
    delete_sandbox = blocking(sandboxes.delete_if_ours)
    list_volumes = blocking(volumes.names)
    delete_volume = blocking(volumes.delete)
    list_snapshots = blocking(snapshots.list_own)
    find_snapshot = blocking(snapshots.find)
    delete_snapshot = blocking(snapshots.delete)
    _build = staticmethod(snapshots.build)
    _machine = V0Machine

    def __init__(self, api_key: str, api_url: str | None, region: str | None) -> None:
        # Daytona's own name for this API's address. Unlike DAYTONA_API_URL, it does not select the provider.
        self._api_url = api_url or os.environ.get("DAYTONA_V0_API_URL") or None
        super().__init__(Client, api_key, self._api_url, region=region)

    @classmethod
    def from_settings(cls, *, allow_unconfined: bool) -> Self:
        settings = DaytonaSettings.load(provider=cls.name)
        return cls(settings.key(), settings.daytona_api_url, settings.daytona_target)

    @staticmethod
    def sizes_for(spec: SandboxSpec, memory_mib: int, input_mib: float) -> dict[str, int]:
        if spec.snapshot:  # which fixes them
            return {}
        disk = whole_gib(2048 + 2 * input_mib)  # The archive lies beside the files until it is unpacked.
        return {"memory_mib": min(memory_mib, _MOST_MEMORY_MIB), "disk_mib": min(disk, _MOST_DISK_MIB)}

    def _create(self, request: SandboxRequest, patience: Patience) -> Sandbox:
        asked = creation(request.spec, self._region)
        if not is_cloud(self._api_url):
            refuse_domains(asked)
        if asked.snapshot or asked.build_info:
            return self._start(request, patience)
        with contextlib.suppress(AuthenticationError):  # a key need not be allowed to read snapshots
            ours = wait_for(self._call(snapshots.find, patience, default_recipe().name))
            if ours and ours.state == "ready":
                return self._start(request, patience, snapshot=ours.name)
        return self._start_if_usable(request, patience) or self._start(request, patience, image=DEFAULT_BASE_IMAGE)
