"""The control plane's `/volumes`."""

from aiohttp import web
from daytona.v2._gen import api

from fleet_rlm.testing.emulator.cloud import Volume
from fleet_rlm.testing.emulator.v2.wire import page, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, Json, require_supported, timestamp

routes = web.RouteTableDef()


@routes.post("/volumes")
async def _create(request: web.Request) -> web.Response:
    body = await read(request, api.CreateVolumeRequest)
    require_supported(body, ("name", "type"))
    volume = request.app[CLOUD].create_volume(body["name"], object_store=body.get("type") == "bucket")
    return reply(api.Volume, _describe(volume), 201)


@routes.get("/volumes/{id}")
async def _get(request: web.Request) -> web.Response:
    return reply(api.Volume, _describe(request.app[CLOUD].get_volume(request.match_info["id"])))


@routes.get("/volumes/search")
async def _search(request: web.Request) -> web.Response:
    require_supported(request.query, ("limit", "cursor"))
    found = {volume.number: _describe(volume) for volume in request.app[CLOUD].volumes}
    return reply(api.VolumeSearchPage, page(request, "volumes", found))


@routes.delete("/volumes/{id}")
async def _delete(request: web.Request) -> web.Response:
    request.app[CLOUD].delete_volume(request.match_info["id"])
    return web.Response(status=204)


def _describe(volume: Volume) -> Json:
    return {
        "id": volume.id,
        "name": volume.name,
        "status": "ready",
        "type": "bucket" if volume.object_store else "disk",
        "created_at": timestamp(volume.created_at),
        "updated_at": timestamp(volume.created_at),
    }
