"""The control plane's `/sandboxes`."""

import asyncio
import contextlib
import secrets

from aiohttp import web
from daytona.v2._gen import api

from fleet_rlm.testing.emulator.cloud import Sandbox
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2 import rules
from fleet_rlm.testing.emulator.v2.wire import page, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, Json, labelled, number, origin, require_supported, timestamp

_DEFAULT_LEASE_SECONDS = 300
_DEFAULT_TOKEN_SECONDS = 3600
_DEFAULTS = {"cpu": 0.0625, "cores_max": 16, "memory_mib": 1024, "disk_mib": 512, "region_id": "earth"}

routes = web.RouteTableDef()


@routes.post("/sandboxes")
async def _create(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    body = await read(request, api.CreateSandboxRequest)
    rules.check_create(body)
    key = request.headers.get("Idempotency-Key") or body.get("idempotency_key")
    if not key:
        raise Refusal("BAD_REQUEST", "an Idempotency-Key is required")
    answer: Json = {"wait_cap_seconds": 60}
    sandbox = next((other for other in cloud.running if other.idempotency_key == key), None)  # Deleting frees a key.
    if sandbox:
        if {**sandbox.body, "wait_seconds": 0} != {**body, "wait_seconds": 0}:
            raise Refusal("IDEMPOTENCY_KEY_REUSED", "this key was used with other arguments")
    else:
        mounts = {each["mount_path"]: cloud.get_volume(each["volume"]) for each in body.get("volumes", [])}
        sandbox = cloud.create(
            body.get("image"),
            body,
            memory_mib=body.get("memory_max_mib"),
            lease_seconds=body.get("lifecycle_policy", {}).get("timeout_seconds") or _DEFAULT_LEASE_SECONDS,
            mounts=mounts,
        )
        sandbox.idempotency_key = key
        token, expires_at = _new_token(request, sandbox, None)  # A replay gets none.
        answer |= {"access_token": token, "access_token_expires_at": expires_at}
    return reply(api.SandboxCreateOperation, {**_summary(request, sandbox), **answer}, 202)


@routes.get("/sandboxes/{id}")
async def _get(request: web.Request) -> web.Response:
    sandbox = request.app[CLOUD].get(request.match_info["id"])
    await _hold(request, [sandbox])
    return reply(api.Sandbox, _describe(request, sandbox))


@routes.get("/sandboxes/batch-wait")
async def _batch_wait(request: web.Request) -> web.Response:
    cloud, ids = request.app[CLOUD], request.query.get("ids", "").split(",")
    sandboxes = [cloud.sandboxes[id] for id in ids if id in cloud.sandboxes]
    await _hold(request, sandboxes)
    return reply(api.SandboxList, {"sandboxes": [_describe(request, sandbox) for sandbox in sandboxes]})


@routes.get("/sandboxes/search")
async def _search(request: web.Request) -> web.Response:
    return reply(api.SandboxSearchPage, _search_page(request))


def _search_page(request: web.Request) -> Json:
    require_supported(request.query, ("labels", "status", "limit", "cursor"))
    statuses = request.query.get("status", "running,deleting").split(",")
    found = {place: _describe(request, each) for place, each in labelled(request).items() if each.status in statuses}
    return page(request, "sandboxes", found)


@routes.get("/sandboxes")
async def _list_all(request: web.Request) -> web.Response:
    """For a test that makes search fail. A deployment that has search answers 410 here."""
    require_supported(request.query, ("limit", "cursor"))
    found = _search_page(request)
    return reply(api.SandboxPage, {"sandboxes": found["sandboxes"], "next_cursor": found.get("next_cursor")})


@routes.delete("/sandboxes/{id}")
async def _delete(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    sandbox = cloud.get(request.match_info["id"])
    if sandbox.status != "deleting":
        cloud.delete(_running(request))
    return reply(api.AsyncOperation, {"id": sandbox.id, "status": sandbox.status}, 202)


@routes.get("/sandboxes/{id}/network-policy")
async def _get_network_policy(request: web.Request) -> web.Response:
    """It is reported as applied, though nothing here enforces it."""
    asked = _running(request).body.get("network_policy", {})
    closed = asked.get("block_all") or asked.get("allow_domains") is not None
    in_force = {"version": 2, "allow_cidrs": [], **asked, "block_all": True} if closed else None
    response = reply(api.NetworkPolicy, {"desired": in_force, "desired_revision": 1, "applied": in_force})
    response.etag = "1"
    return response


@routes.put("/sandboxes/{id}/labels")
async def _set_labels(request: web.Request) -> web.Response:
    body = await read(request, api.SetSandboxLabelsRequest)
    sandbox = _running(request)
    sandbox.labels = body.get("labels", {})
    return reply(api.SandboxLabels, {"id": sandbox.id, "labels": sandbox.labels})


@routes.patch("/sandboxes/{id}/lifecycle-policy")
async def _renew(request: web.Request) -> web.Response:
    policy = await read(request, api.UpdateSandboxLifecyclePolicyRequest)
    rules.check_lifecycle(policy)
    sandbox = _running(request)
    if "timeout_seconds" in policy:
        request.app[CLOUD].renew(sandbox, policy["timeout_seconds"])
    return reply(api.SandboxLifecyclePolicy, {"id": sandbox.id, "lifecycle_policy": _lifecycle(sandbox)})


@routes.post("/sandboxes/{id}/access-token")
async def _mint_token(request: web.Request) -> web.Response:
    body = await read(request, api.MintSandboxAccessTokenRequest)
    require_supported(body, ["ttl_seconds"])
    token, expires_at = _new_token(request, _running(request), body.get("ttl_seconds"))
    answer = {"access_token": token, "expires_at": expires_at}
    return reply(api.SandboxAccessToken, {**answer, "operations": ["toolbox"], "token_type": "Bearer"})


def _new_token(request: web.Request, sandbox: Sandbox, seconds: int | None) -> tuple[str, str]:
    """A token for the sandbox's toolbox, and when it expires."""
    token = secrets.token_urlsafe(24)
    sandbox.tokens[token] = request.app[CLOUD].now() + (seconds or _DEFAULT_TOKEN_SECONDS)
    return token, timestamp(sandbox.tokens[token])


def _running(request: web.Request) -> Sandbox:
    sandbox = request.app[CLOUD].get(request.match_info["id"])
    if sandbox.status == "deleting":
        raise Refusal("CONFLICT", f"sandbox {sandbox.id} is being deleted")
    sandbox.require_running()
    return sandbox


async def _hold(request: web.Request, sandboxes: list[Sandbox]) -> None:
    """Hold a read until its sandboxes have the status that it waits for. The only change here is deletion."""
    if request.query.get("wait_exact", request.query.get("wait", "running")) != "running":
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(number(request, "timeout_ms", 30_000) / 1000):
                for sandbox in sandboxes:
                    await sandbox.deleted.wait()


def _lifecycle(sandbox: Sandbox) -> Json:
    return {
        "timeout_seconds": sandbox.lease_seconds,
        "timeout_at": timestamp(sandbox.expires_at),
        "on_timeout": "delete",
        "wake_on_request": False,
    }


def _summary(request: web.Request, sandbox: Sandbox) -> Json:
    return {
        "id": sandbox.id,
        "name": sandbox.body.get("name", f"sandbox-{sandbox.id[:8]}"),
        "status": sandbox.status,
        "image": {"id": sandbox.source.id, "name": sandbox.source.name},
        "lifecycle_policy": _lifecycle(sandbox),
        "toolbox_proxy_url": f"{origin(request)}/toolbox",
    }


def _describe(request: web.Request, sandbox: Sandbox) -> Json:
    return {
        **_summary(request, sandbox),
        **{name: sandbox.body.get(name, default) for name, default in _DEFAULTS.items()},
        "class": "linux",
        "labels": sandbox.labels,
        "created_at": timestamp(sandbox.created_at),
        "persistent": False,
        "port_map": [],
    }
