"""The control plane's `/snapshots`, which are the account's named images."""

import math

import daytona_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.faults import Faults
from fleet_rlm.testing.emulator.images import Image
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.wire import API, address, read, reply
from fleet_rlm.testing.emulator.v2.wire import Json, number, require_supported, timestamp

_STATES = {"ready": "active", "building": "building", "failed": "build_failed"}
_IDLE_SECONDS = 14 * 86400


class SnapshotRoutes:
    def __init__(self, cloud: Cloud, faults: Faults) -> None:
        self._cloud = cloud
        self._faults = faults
        self._activated_at: dict[str, float] = {}

    def routes(self) -> list[web.RouteDef]:
        one = f"{API}/snapshots/{{id}}"
        return [
            web.post(f"{API}/snapshots", self.create),
            web.get(f"{API}/snapshots", self.search),
            web.get(one, self.get),
            web.delete(one, self.delete),
            web.post(f"{one}/activate", self.activate),
            web.get(f"{one}/build-logs-url", self.locate_log),
            web.get(f"{one}/build-logs", self.read_log),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await read(request, models.CreateSnapshot)
        require_supported(body, ("name", "buildInfo", "regionId"))
        if "buildInfo" not in body:
            raise Refusal("BAD_REQUEST", "Must specify either an image name or build information")
        require_supported((key for key, value in body["buildInfo"].items() if value), ["dockerfileContent"])
        image = self._cloud.images.build(body["buildInfo"]["dockerfileContent"], body["name"])
        self._activated_at[image.id] = self._cloud.now()
        return reply(models.SnapshotDto, {**self._describe(image), "state": "pending"})

    async def search(self, request: web.Request) -> web.Response:
        require_supported(request.query, ("page", "limit"))
        page, limit = number(request, "page", 1), number(request, "limit", 100)
        if page < 1 or not 1 <= limit <= 200:
            raise Refusal("BAD_REQUEST", "page counts from 1, and limit is from 1 to 200")
        named = [self._describe(image) for image in self._cloud.images.all if image.name]
        counts = {"total": len(named), "page": page, "totalPages": math.ceil(len(named) / limit)}
        return reply(models.PaginatedSnapshots, {"items": named[(page - 1) * limit :][:limit], **counts})

    async def get(self, request: web.Request) -> web.Response:
        return reply(models.SnapshotDto, self._describe(self._find(request)))

    async def delete(self, request: web.Request) -> web.Response:
        self._cloud.images.delete(self._find(request).id)
        return web.Response()

    async def activate(self, request: web.Request) -> web.Response:
        self._activated_at[self._find(request).id] = self._cloud.now()
        return await self.get(request)

    async def locate_log(self, request: web.Request) -> web.Response:
        return reply(models.Url, {"url": f"{address(request)}/snapshots/{self._find(request).id}/build-logs"})

    async def read_log(self, request: web.Request) -> web.StreamResponse:
        image, response = self._find(request), web.StreamResponse()
        async with self._faults.stream(request, response) as stream:
            async for line in image.follow_log():
                await stream.send(f"{line}\n".encode)
        return response

    def require_active(self, name: str) -> None:
        """Using a snapshot keeps it active."""
        image = self._cloud.images.bootable(name)
        if self._is_idle(image):
            raise Refusal("IMAGE_INACTIVE", f"{name} is inactive")
        if image.id in self._activated_at:
            self._activated_at[image.id] = self._cloud.now()

    def _find(self, request: web.Request) -> Image:
        return self._cloud.images.get(request.match_info["id"])

    def _is_idle(self, image: Image) -> bool:
        return (
            image.status == "ready" and self._cloud.now() - self._activated_at.get(image.id, math.inf) > _IDLE_SECONDS
        )

    def _describe(self, image: Image) -> Json:
        return {
            "id": image.id,
            "name": image.name,
            "general": image.reference is None,
            "state": "inactive" if self._is_idle(image) else _STATES[image.status],
            "errorReason": image.error,
            "cpu": 1,
            "gpu": 0,
            "mem": 1,
            "disk": 3,
            "createdAt": timestamp(image.created_at),
            "updatedAt": timestamp(image.created_at),
        }
