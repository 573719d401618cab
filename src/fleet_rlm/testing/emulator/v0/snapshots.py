"""The control plane's `/snapshots`, which are the account's named images."""

import math

import daytona_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.images import Image
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.wire import address, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, FAULTS, Json, number, require_supported, timestamp, turned_on

_STATES = {"ready": "active", "building": "building", "failed": "build_failed"}
_IDLE_SECONDS = 14 * 86400

routes = web.RouteTableDef()


@routes.post("/api/snapshots")
async def _create(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    body = await read(request, models.CreateSnapshot)
    require_supported(body, ("name", "buildInfo", "regionId"))
    if "buildInfo" not in body:
        raise Refusal("BAD_REQUEST", "Must specify either an image name or build information")
    require_supported(turned_on(body["buildInfo"]), ["dockerfileContent"])
    image = cloud.images.build(body["buildInfo"]["dockerfileContent"], body["name"])
    image.activated_at = cloud.now()
    return reply(models.SnapshotDto, {**_describe(request, image), "state": "pending"})


@routes.get("/api/snapshots")
async def _search(request: web.Request) -> web.Response:
    require_supported(request.query, ("page", "limit"))
    page, limit = number(request, "page", 1), number(request, "limit", 100)
    if page < 1 or not 1 <= limit <= 200:
        raise Refusal("BAD_REQUEST", "page counts from 1, and limit is from 1 to 200")
    named = [_describe(request, image) for image in request.app[CLOUD].images.all if image.name]
    counts = {"total": len(named), "page": page, "totalPages": math.ceil(len(named) / limit)}
    return reply(models.PaginatedSnapshots, {"items": named[(page - 1) * limit :][:limit], **counts})


@routes.get("/api/snapshots/{id}")
async def _get(request: web.Request) -> web.Response:
    return reply(models.SnapshotDto, _describe(request, _find(request)))


@routes.delete("/api/snapshots/{id}")
async def _delete(request: web.Request) -> web.Response:
    request.app[CLOUD].images.delete(_find(request))
    return web.Response()


@routes.post("/api/snapshots/{id}/activate")
async def _activate(request: web.Request) -> web.StreamResponse:
    _find(request).activated_at = request.app[CLOUD].now()
    return await _get(request)


@routes.get("/api/snapshots/{id}/build-logs-url")
async def _locate_log(request: web.Request) -> web.Response:
    return reply(models.Url, {"url": f"{address(request)}/snapshots/{_find(request).id}/build-logs"})


@routes.get("/api/snapshots/{id}/build-logs")
async def _read_log(request: web.Request) -> web.StreamResponse:
    image, response = _find(request), web.StreamResponse()
    async with request.app[FAULTS].stream(request, response) as stream:
        async for line in image.follow_log():
            await stream.send(f"{line}\n".encode)
    return response


def require_active(cloud: Cloud, name: str) -> None:
    """Refuse a snapshot that has gone unused for too long. Using one keeps it active."""
    image = cloud.images.bootable(name)
    if _is_idle(cloud, image):
        raise Refusal("IMAGE_INACTIVE", f"{name} is inactive")
    if image.activated_at:
        image.activated_at = cloud.now()


def _find(request: web.Request) -> Image:
    return request.app[CLOUD].images.get(request.match_info["id"])


def _is_idle(cloud: Cloud, image: Image) -> bool:
    return image.status == "ready" and cloud.now() - (image.activated_at or math.inf) > _IDLE_SECONDS


def _describe(request: web.Request, image: Image) -> Json:
    return {
        "id": image.id,
        "name": image.name,
        "general": image.reference is None,
        "state": "inactive" if _is_idle(request.app[CLOUD], image) else _STATES[image.status],
        "errorReason": image.error,
        "cpu": 1,
        "gpu": 0,
        "mem": 1,
        "disk": 3,
        "createdAt": timestamp(image.created_at),
        "updatedAt": timestamp(image.created_at),
    }
