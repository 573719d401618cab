"""The control plane's `/sandboxes`."""

import asyncio
import contextlib
import json

from aiohttp import web
from daytona.v2._gen.api.models.async_operation import AsyncOperation
from daytona.v2._gen.api.models.create_sandbox_request import CreateSandboxRequest
from daytona.v2._gen.api.models.mint_sandbox_access_token_request import MintSandboxAccessTokenRequest
from daytona.v2._gen.api.models.network_policy import NetworkPolicy
from daytona.v2._gen.api.models.sandbox import Sandbox as SandboxBody
from daytona.v2._gen.api.models.sandbox_access_token import SandboxAccessToken
from daytona.v2._gen.api.models.sandbox_create_operation import SandboxCreateOperation
from daytona.v2._gen.api.models.sandbox_labels import SandboxLabels
from daytona.v2._gen.api.models.sandbox_lifecycle_policy import SandboxLifecyclePolicy
from daytona.v2._gen.api.models.sandbox_list import SandboxList
from daytona.v2._gen.api.models.sandbox_page import SandboxPage
from daytona.v2._gen.api.models.sandbox_search_page import SandboxSearchPage
from daytona.v2._gen.api.models.set_sandbox_labels_request import SetSandboxLabelsRequest
from daytona.v2._gen.api.models.update_sandbox_lifecycle_policy_request import UpdateSandboxLifecyclePolicyRequest

from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2 import rules
from fleet_rlm.testing.emulator.v2.access import Access
from fleet_rlm.testing.emulator.v2.wire import Json, number, page, read, reply, require_supported, timestamp

_DEFAULT_LEASE_SECONDS = 300
_DEFAULTS = {"cpu": 0.0625, "cores_max": 16, "memory_mib": 1024, "disk_mib": 512, "region_id": "earth"}


class SandboxRoutes:
    def __init__(self, cloud: Cloud, access: Access) -> None:
        self._cloud = cloud
        self._access = access
        self._by_idempotency_key: dict[str, Sandbox] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/sandboxes", self.create),
            web.get("/sandboxes", self.list_all),
            web.get("/sandboxes/search", self.search),
            web.get("/sandboxes/batch-wait", self.batch_wait),
            web.get("/sandboxes/{id}", self.get),
            web.delete("/sandboxes/{id}", self.delete),
            web.get("/sandboxes/{id}/network-policy", self.get_network_policy),
            web.put("/sandboxes/{id}/labels", self.set_labels),
            web.patch("/sandboxes/{id}/lifecycle-policy", self.renew),
            web.post("/sandboxes/{id}/access-token", self.mint_token),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await read(request, CreateSandboxRequest)
        rules.check_create(body)
        key = request.headers.get("Idempotency-Key") or body.get("idempotency_key")
        if not key:
            raise Refusal("BAD_REQUEST", "an Idempotency-Key is required")
        answer: Json = {"wait_cap_seconds": 60}
        sandbox = self._by_idempotency_key.get(key)
        if sandbox and sandbox.status == "running":  # Deleting a sandbox frees its key.
            if {**sandbox.body, "wait_seconds": 0} != {**body, "wait_seconds": 0}:
                raise Refusal("IDEMPOTENCY_KEY_REUSED", "this key was used with other arguments")
        else:
            sandbox = self._by_idempotency_key[key] = self._cloud.create(
                body.get("image"),
                body,
                labels=body.get("labels", {}),
                env=body.get("env", {}),
                memory_mib=body.get("memory_max_mib"),
                lease_seconds=body.get("lifecycle_policy", {}).get("timeout_seconds") or _DEFAULT_LEASE_SECONDS,
                mounts={
                    each["mount_path"]: self._cloud.volumes.get(each["volume"]) for each in body.get("volumes", [])
                },
            )
            token, expires_at = self._access.mint(sandbox)  # A replay gets none.
            answer |= {"access_token": token, "access_token_expires_at": timestamp(expires_at)}
        return reply(SandboxCreateOperation, {**_summary(request, sandbox), **answer}, 202)

    async def get(self, request: web.Request) -> web.Response:
        sandbox = self._cloud.get(request.match_info["id"])
        await _hold(request, [sandbox])
        return reply(SandboxBody, _describe(request, sandbox))

    async def batch_wait(self, request: web.Request) -> web.Response:
        ids = request.query.get("ids", "").split(",")
        sandboxes = [self._cloud.sandboxes[id] for id in ids if id in self._cloud.sandboxes]
        await _hold(request, sandboxes)
        return reply(SandboxList, {"sandboxes": [_describe(request, sandbox) for sandbox in sandboxes]})

    async def search(self, request: web.Request) -> web.Response:
        require_supported(request.query, ("labels", "status", "limit", "cursor"))
        try:
            labels = json.loads(request.query.get("labels", "{}")).items()
        except (ValueError, AttributeError):
            raise Refusal("BAD_REQUEST", "labels must be a JSON object") from None
        statuses = request.query.get("status", "running,deleting").split(",")
        found = {
            position: _describe(request, sandbox)
            for position, sandbox in enumerate(self._cloud.sandboxes.values())
            if sandbox.status in statuses and labels <= sandbox.labels.items()
        }
        return reply(SandboxSearchPage, page(request, "sandboxes", found))

    async def list_all(self, request: web.Request) -> web.Response:
        """For a test that makes search fail. A deployment that has search answers 410 here."""
        require_supported(request.query, ("limit", "cursor"))
        found = json.loads((await self.search(request)).text or "")
        return reply(SandboxPage, {"sandboxes": found["sandboxes"], "next_cursor": found.get("next_cursor")})

    async def delete(self, request: web.Request) -> web.Response:
        sandbox = self._cloud.get(request.match_info["id"])
        if sandbox.status != "deleting":
            self._cloud.delete(self._running(request))
        return reply(AsyncOperation, {"id": sandbox.id, "status": sandbox.status}, 202)

    async def get_network_policy(self, request: web.Request) -> web.Response:
        """It is reported as applied, though nothing here enforces it."""
        asked = self._running(request).body.get("network_policy", {})
        closed = asked.get("block_all") or asked.get("allow_domains") is not None
        in_force = {"version": 2, "allow_cidrs": [], **asked, "block_all": True} if closed else None
        response = reply(NetworkPolicy, {"desired": in_force, "desired_revision": 1, "applied": in_force})
        response.etag = "1"
        return response

    async def set_labels(self, request: web.Request) -> web.Response:
        body = await read(request, SetSandboxLabelsRequest)
        sandbox = self._running(request)
        sandbox.labels = body.get("labels", {})
        return reply(SandboxLabels, {"id": sandbox.id, "labels": sandbox.labels})

    async def renew(self, request: web.Request) -> web.Response:
        policy = await read(request, UpdateSandboxLifecyclePolicyRequest)
        rules.check_lifecycle(policy)
        sandbox = self._running(request)
        if "timeout_seconds" in policy:
            self._cloud.renew(sandbox, policy["timeout_seconds"])
        return reply(SandboxLifecyclePolicy, {"id": sandbox.id, "lifecycle_policy": _lifecycle(sandbox)})

    async def mint_token(self, request: web.Request) -> web.Response:
        body = await read(request, MintSandboxAccessTokenRequest)
        require_supported(body, ["ttl_seconds"])
        token, expires_at = self._access.mint(self._running(request), body.get("ttl_seconds"))
        answer = {"access_token": token, "expires_at": timestamp(expires_at)}
        return reply(SandboxAccessToken, {**answer, "operations": ["toolbox"], "token_type": "Bearer"})

    def _running(self, request: web.Request) -> Sandbox:
        sandbox = self._cloud.get(request.match_info["id"])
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
        # From the request, so that a client behind a proxy keeps going through it.
        "toolbox_proxy_url": f"{request.scheme}://{request.host}/toolbox",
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
