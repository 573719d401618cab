"""The control plane's `/sandbox`."""

import ipaddress
import re

import daytona_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator import builds
from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.images import Image
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.snapshots import require_active
from fleet_rlm.testing.emulator.v0.volumes import mountable
from fleet_rlm.testing.emulator.v0.wire import address, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, Json, labelled, number, require_supported, turned_on

_RESOURCES = {"cpu": 1, "memory": 1, "disk": 3}
_LARGEST = {"cpu": 4, "memory": 8, "disk": 10}
_ALLOW_LISTS = {"networkAllowList": 10, "domainAllowList": 10}
_ECHOED = {**_RESOURCES, **dict.fromkeys(_ALLOW_LISTS), "networkBlockAll": False, "target": "earth"}
_SUPPORTED = (*_ECHOED, "name", "snapshot", "buildInfo", "env", "labels", "volumes", "autoStopInterval")
_STATES = {"running": "started", "deleting": "destroying"}
_NEVER_MINUTES = 10**7
_BOOT_ERROR = "timeout waiting for daemon to start"

routes = web.RouteTableDef()


@routes.post("/api/sandbox")
async def _create(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    body = await read(request, models.CreateSandbox)
    _check_settings(body)
    if "name" in body and any(other.body.get("name") == body["name"] for other in cloud.running):
        raise Refusal("CONFLICT", f"Sandbox with name {body['name']} already exists")
    mounts = {mount["mountPath"]: mountable(cloud, mount["volumeId"]) for mount in body.get("volumes", [])}
    built = _pull(cloud, body["buildInfo"]["dockerfileContent"]) if "buildInfo" in body else None
    error = built.error if built else None
    try:
        if "snapshot" in body:
            require_active(cloud, body["snapshot"])
        sandbox = cloud.create(
            "no-python" if error else built.id if built else body.get("snapshot"),
            body,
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
    sandbox.is_v0 = True
    if error:
        _fail(cloud, sandbox, "build_failed", error)
    elif "unbootable" in (sandbox.source.reference or ""):
        _fail(cloud, sandbox, "error", _BOOT_ERROR)
        if not built:  # Only a create from a snapshot waits for the start.
            raise Refusal("BAD_REQUEST", f"Sandbox failed to start: {_BOOT_ERROR}")
    described = _describe(request, sandbox)
    return reply(models.Sandbox, described | ({"state": "pending_build", "errorReason": None} if built else {}))


@routes.get("/api/sandbox/{id}")
async def _get(request: web.Request) -> web.Response:
    return reply(models.Sandbox, _describe(request, _find(request)))


@routes.get("/api/sandbox")
async def _search(request: web.Request) -> web.Response:
    require_supported(request.query, ("labels", "limit", "cursor"))
    start, limit = number(request, "cursor", 0), min(number(request, "limit", 100), 200)
    found = [(place, each) for place, each in labelled(request).items() if place >= start and _is_visible(each)]
    items = [_summarize(request, sandbox) for _, sandbox in found[:limit]]
    cursor = str(found[limit][0]) if len(found) > limit else None
    return reply(models.ListSandboxesResponse, {"items": items, "nextCursor": cursor})


@routes.delete("/api/sandbox/{id}")
async def _delete(request: web.Request) -> web.Response:
    request.app[CLOUD].delete(sandbox := _settled(request))
    return reply(models.Sandbox, _describe(request, sandbox))


@routes.put("/api/sandbox/{id}/labels")
async def _replace_labels(request: web.Request) -> web.Response:
    body = await read(request, models.SandboxLabels)
    _settled(request).labels = body["labels"]
    return reply(models.SandboxLabels, body)


@routes.post("/api/sandbox/{id}/last-activity")
async def _note_activity(request: web.Request) -> web.Response:
    sandbox = _settled(request)
    request.app[CLOUD].renew(sandbox, sandbox.lease_seconds)
    return web.Response(status=201)


@routes.post(r"/api/sandbox/{id}/autostop/{minutes:\d+}")
async def _set_autostop(request: web.Request) -> web.Response:
    """The new interval runs from the last activity, which this is not."""
    cloud = request.app[CLOUD]
    sandbox, seconds = _settled(request), _seconds(int(request.match_info["minutes"]))
    idle = cloud.now() - (sandbox.expires_at - sandbox.lease_seconds)
    cloud.renew(sandbox, seconds - int(idle))
    sandbox.lease_seconds = seconds
    return reply(models.Sandbox, _describe(request, sandbox))


def _fail(cloud: Cloud, sandbox: Sandbox, state: str, reason: str) -> None:
    """It stays until it is deleted: auto-stop looks only at started sandboxes."""
    sandbox.failure = {"state": state, "errorReason": reason}
    cloud.renew(sandbox, _seconds(0))


def _pull(cloud: Cloud, dockerfile: str) -> Image:
    base, requirements = builds.parse(dockerfile)
    image = cloud.images.pull(base, None)
    image.has_packages = bool(requirements)
    try:
        image.log += builds.install(requirements)
    except builds.BuildFailed as error:
        image.status, image.error = "failed", str(error)
    return image


def _is_visible(sandbox: Sandbox) -> bool:
    return sandbox.is_v0 and sandbox.status != "deleted"


def _find(request: web.Request) -> Sandbox:
    wanted = request.match_info["id"]
    for sandbox in filter(_is_visible, reversed(request.app[CLOUD].sandboxes.values())):
        if wanted in (sandbox.id, sandbox.body.get("name")):
            return sandbox
    raise Refusal("NOT_FOUND", f"Sandbox with ID or name {wanted} not found")


def _settled(request: web.Request) -> Sandbox:
    sandbox = _find(request)
    if sandbox.status != "running":
        raise Refusal("CONFLICT", "Sandbox state change in progress")
    return sandbox


def _summarize(request: web.Request, sandbox: Sandbox) -> Json:
    failure = sandbox.failure if sandbox.status == "running" else {}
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


def _describe(request: web.Request, sandbox: Sandbox) -> Json:
    return {**_summarize(request, sandbox), "env": sandbox.env, "kvm": False}


def _seconds(minutes: int) -> int:
    return 60 * (minutes or _NEVER_MINUTES)


def _check_settings(body: Json) -> None:
    """What the SDK's models say in prose, and so do not check."""
    require_supported(turned_on(body), _SUPPORTED)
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
        require_supported(turned_on(mount), ("volumeId", "mountPath"))
        if not re.match(r"/(?!(proc|sys|dev|boot|etc|s?bin|lib(64)?)(/|$)).", mount["mountPath"]):
            raise Refusal("BAD_REQUEST", f"Invalid mount path {mount['mountPath']}")
