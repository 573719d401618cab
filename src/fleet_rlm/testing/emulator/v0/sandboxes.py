"""The control plane's `/sandbox`."""

import ipaddress
import json
import re
from weakref import WeakSet

import daytona_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator import builds
from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.images import Image
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.snapshots import SnapshotRoutes
from fleet_rlm.testing.emulator.v0.volumes import VolumeRoutes
from fleet_rlm.testing.emulator.v0.wire import API, address, read, reply
from fleet_rlm.testing.emulator.v2.wire import Json, number, require_supported

_RESOURCES = {"cpu": 1, "memory": 1, "disk": 3}
_LARGEST = {"cpu": 4, "memory": 8, "disk": 10}
_ALLOW_LISTS = {"networkAllowList": 10, "domainAllowList": 10}
_ECHOED = {**_RESOURCES, **dict.fromkeys(_ALLOW_LISTS), "networkBlockAll": False, "target": "earth"}
_SUPPORTED = (*_ECHOED, "name", "snapshot", "buildInfo", "env", "labels", "volumes", "autoStopInterval")
_STATES = {"running": "started", "deleting": "destroying"}
_NEVER_MINUTES = 10**7
_BOOT_ERROR = "timeout waiting for daemon to start"


class SandboxRoutes:
    def __init__(self, cloud: Cloud, snapshots: SnapshotRoutes, volumes: VolumeRoutes) -> None:
        self._snapshots = snapshots
        self._cloud = cloud
        self._volumes = volumes
        self._made: WeakSet[Sandbox] = WeakSet()
        self._failures: dict[str, Json] = {}

    def routes(self) -> list[web.RouteDef]:
        one = f"{API}/sandbox/{{id}}"
        return [
            web.post(f"{API}/sandbox", self.create),
            web.get(f"{API}/sandbox", self.search),
            web.get(one, self.get),
            web.delete(one, self.delete),
            web.put(f"{one}/labels", self.replace_labels),
            web.post(f"{one}/last-activity", self.note_activity),
            web.post(rf"{one}/autostop/{{minutes:\d+}}", self.set_autostop),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await read(request, models.CreateSandbox)
        _check_settings(body)
        if "name" in body and any(other.body.get("name") == body["name"] for other in self._cloud.running):
            raise Refusal("CONFLICT", f"Sandbox with name {body['name']} already exists")
        mounts = {mount["mountPath"]: self._volumes.mountable(mount["volumeId"]) for mount in body.get("volumes", [])}
        built = self._pull(body["buildInfo"]["dockerfileContent"]) if "buildInfo" in body else None
        error = built.error if built else None
        try:
            if "snapshot" in body:
                self._snapshots.require_active(body["snapshot"])
            sandbox = self._cloud.create(
                "no-python" if error else built.id if built else body.get("snapshot"),
                body,
                labels=body.get("labels", {}),
                env=body.get("env", {}),
                memory_mib=body.get("memory", 0) * 1024 or None,
                lease_seconds=_seconds(body.get("autoStopInterval", 15)),
                mounts=mounts,
            )
        except Refusal as refusal:
            if refusal.code == "LIMIT_EXCEEDED":
                raise Refusal("BAD_REQUEST", f"Total CPU limit exceeded: {refusal}") from None
            if "IMAGE" in refusal.code:
                raise Refusal("BAD_REQUEST", f"Snapshot is not available: {refusal}") from None
            raise
        self._made.add(sandbox)
        if error:
            self._fail(sandbox, "build_failed", error)
        elif "unbootable" in (sandbox.source.reference or ""):
            self._fail(sandbox, "error", _BOOT_ERROR)
            if not built:  # Only a create from a snapshot waits for the start.
                raise Refusal("BAD_REQUEST", f"Sandbox failed to start: {_BOOT_ERROR}")
        described = self._describe(request, sandbox)
        return reply(models.Sandbox, described | ({"state": "pending_build", "errorReason": None} if built else {}))

    async def get(self, request: web.Request) -> web.Response:
        return reply(models.Sandbox, self._describe(request, self._find(request)))

    async def search(self, request: web.Request) -> web.Response:
        require_supported(request.query, ("labels", "limit", "cursor"))
        try:
            labels = json.loads(request.query.get("labels", "{}")).items()
        except (ValueError, AttributeError):
            raise Refusal("BAD_REQUEST", "labels must be a JSON object") from None
        start, limit = number(request, "cursor", 0), min(number(request, "limit", 100), 200)
        found = [
            (position, sandbox)
            for position, sandbox in enumerate(self._cloud.sandboxes.values())
            if position >= start and self._is_visible(sandbox) and labels <= sandbox.labels.items()
        ]
        items = [self._summarize(request, sandbox) for _, sandbox in found[:limit]]
        cursor = str(found[limit][0]) if len(found) > limit else None
        return reply(models.ListSandboxesResponse, {"items": items, "nextCursor": cursor})

    async def delete(self, request: web.Request) -> web.Response:
        self._cloud.delete(sandbox := self._settled(request))
        return reply(models.Sandbox, self._describe(request, sandbox))

    async def replace_labels(self, request: web.Request) -> web.Response:
        body = await read(request, models.SandboxLabels)
        self._settled(request).labels = body["labels"]
        return reply(models.SandboxLabels, body)

    async def note_activity(self, request: web.Request) -> web.Response:
        sandbox = self._settled(request)
        self._cloud.renew(sandbox, sandbox.lease_seconds)
        return web.Response(status=201)

    async def set_autostop(self, request: web.Request) -> web.Response:
        """The new interval runs from the last activity, which this is not."""
        sandbox, seconds = self._settled(request), _seconds(int(request.match_info["minutes"]))
        idle = self._cloud.now() - (sandbox.expires_at - sandbox.lease_seconds)
        self._cloud.renew(sandbox, seconds - int(idle))
        sandbox.lease_seconds = seconds
        return reply(models.Sandbox, self._describe(request, sandbox))

    def _fail(self, sandbox: Sandbox, state: str, reason: str) -> None:
        """It stays until it is deleted: auto-stop looks only at started sandboxes."""
        self._failures[sandbox.id] = {"state": state, "errorReason": reason}
        self._cloud.renew(sandbox, _seconds(0))

    def _pull(self, dockerfile: str) -> Image:
        base, requirements = builds.parse(dockerfile)
        require_supported(requirements, ())
        return self._cloud.images.pull(base, None)

    def _is_visible(self, sandbox: Sandbox) -> bool:
        return sandbox in self._made and sandbox.status != "deleted"

    def _find(self, request: web.Request) -> Sandbox:
        wanted = request.match_info["id"]
        for sandbox in filter(self._is_visible, reversed(self._cloud.sandboxes.values())):
            if wanted in (sandbox.id, sandbox.body.get("name")):
                return sandbox
        raise Refusal("NOT_FOUND", f"Sandbox with ID or name {wanted} not found")

    def _settled(self, request: web.Request) -> Sandbox:
        sandbox = self._find(request)
        if sandbox.status != "running":
            raise Refusal("CONFLICT", "Sandbox state change in progress")
        return sandbox

    def _summarize(self, request: web.Request, sandbox: Sandbox) -> Json:
        failure = self._failures.get(sandbox.id, {}) if sandbox.status == "running" else {}
        return {
            **{key: sandbox.body.get(key, default) for key, default in _ECHOED.items()},
            "id": sandbox.id,
            "organizationId": "emulator",
            "name": sandbox.body.get("name", sandbox.id),
            "snapshot": sandbox.source.name,
            "user": "daytona",
            "labels": sandbox.labels,
            "public": False,
            "gpu": 0,
            "state": _STATES[sandbox.status],
            "errorReason": None,
            **failure,
            "autoStopInterval": sandbox.lease_seconds // 60 % _NEVER_MINUTES,
            "autoDeleteInterval": 0,
            "toolboxProxyUrl": f"{address(request)}/toolbox",
        }

    def _describe(self, request: web.Request, sandbox: Sandbox) -> Json:
        return {**self._summarize(request, sandbox), "env": sandbox.env, "kvm": False}


def _seconds(minutes: int) -> int:
    return 60 * (minutes or _NEVER_MINUTES)


def _check_settings(body: Json) -> None:
    """What the SDK's models say in prose, and so do not check."""
    require_supported((key for key, value in body.items() if value), _SUPPORTED)
    if body.get("autoDeleteInterval") != 0:
        raise Refusal("NOT_IMPLEMENTED", "the emulator keeps no stopped sandbox: autoDeleteInterval must be 0")
    if "buildInfo" not in body and _RESOURCES.keys() & body.keys():
        raise Refusal("BAD_REQUEST", "Cannot specify Sandbox resources when using a snapshot")
    for name, most in _LARGEST.items():
        if body.get(name, 0) > most:
            raise Refusal("BAD_REQUEST", f"{name} request {body[name]} exceeds maximum allowed per sandbox ({most})")
    if sum(bool(body.get(key)) for key in (*_ALLOW_LISTS, "networkBlockAll")) > 1:
        raise Refusal("BAD_REQUEST", "networkAllowList, domainAllowList and networkBlockAll are mutually exclusive")
    for key, most in _ALLOW_LISTS.items():
        if len(body.get(key, "").split(",")) > most:
            raise Refusal("BAD_REQUEST", f"{key} cannot have more than {most} entries")
    for entry in filter(None, body.get("networkAllowList", "").split(",")):
        try:
            ipaddress.IPv4Network(entry if "/" in entry else "")
        except ValueError:
            raise Refusal("BAD_REQUEST", f"{entry} is not an IPv4 range in CIDR notation") from None
    for mount in body.get("volumes", []):
        require_supported((key for key, value in mount.items() if value), ("volumeId", "mountPath"))
        if not re.match(r"/(?!(proc|sys|dev|boot|etc|s?bin|lib(64)?)(/|$)).", mount["mountPath"]):
            raise Refusal("BAD_REQUEST", f"Invalid mount path {mount['mountPath']}")
