"""The control plane's `/volumes`: object stores, which take a moment to become ready."""

import time

import daytona_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud, Volume
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.wire import read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, Json, timestamp

_MAX_VOLUMES = 100
_PROVISIONING_SECONDS = 0.04

routes = web.RouteTableDef()


@routes.post("/api/volumes")
async def _create(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    body = await read(request, models.CreateVolume)
    if len(cloud.volumes) >= _MAX_VOLUMES:
        raise Refusal("FORBIDDEN", f"Volume quota exceeded. Maximum allowed: {_MAX_VOLUMES}")
    try:
        volume = cloud.create_volume(body["name"], object_store=True)
    except Refusal as taken:
        raise Refusal("BAD_REQUEST", str(taken)) from None
    return reply(models.VolumeDto, _describe(volume))


@routes.get("/api/volumes")
async def _search(request: web.Request) -> web.Response:
    return reply(models.VolumeDto, [_describe(volume) for volume in request.app[CLOUD].volumes])


@routes.get("/api/volumes/by-name/{id}")
async def _get(request: web.Request) -> web.Response:
    return reply(models.VolumeDto, _describe(request.app[CLOUD].get_volume(request.match_info["id"])))


@routes.delete("/api/volumes/{id}")
async def _delete(request: web.Request) -> web.Response:
    request.app[CLOUD].delete_volume(request.match_info["id"])
    return web.Response()


def mountable(cloud: Cloud, volume_id: str) -> Volume:
    """The volume, if it is ready."""
    volume = cloud.get_volume(volume_id)
    if (state := _describe(volume)["state"]) != "ready":
        raise Refusal("BAD_REQUEST", f"Volume '{volume.name}' is not in a ready state. Current state: {state}")
    return volume


def _describe(volume: Volume) -> Json:
    return {
        "id": volume.id,
        "name": volume.name,
        "organizationId": "emulator",
        "state": "ready" if time.time() - volume.created_at > _PROVISIONING_SECONDS else "pending_create",
        "createdAt": timestamp(volume.created_at),
        "updatedAt": timestamp(volume.created_at),
    }
