"""The control plane's `/volumes`."""

from aiohttp import web
from daytona.v2._gen.api.models.create_volume_request import CreateVolumeRequest
from daytona.v2._gen.api.models.volume import Volume as VolumeBody
from daytona.v2._gen.api.models.volume_search_page import VolumeSearchPage

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.v2.wire import Json, page, read, reply, require_supported, timestamp
from fleet_rlm.testing.emulator.volumes import Volume


class VolumeRoutes:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/volumes", self.create),
            web.get("/volumes/search", self.search),
            web.get("/volumes/{id}", self.get),
            web.delete("/volumes/{id}", self.delete),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await read(request, CreateVolumeRequest)
        require_supported(body, ("name", "type"))
        volume = self._cloud.volumes.create(body["name"], object_store=body.get("type") == "bucket")
        return reply(VolumeBody, _describe(volume), 201)

    async def get(self, request: web.Request) -> web.Response:
        return reply(VolumeBody, _describe(self._cloud.volumes.get(request.match_info["id"])))

    async def search(self, request: web.Request) -> web.Response:
        require_supported(request.query, ("limit", "cursor"))
        found = {volume.number: _describe(volume) for volume in self._cloud.volumes.all}
        return reply(VolumeSearchPage, page(request, "volumes", found))

    async def delete(self, request: web.Request) -> web.Response:
        self._cloud.delete_volume(self._cloud.volumes.get(request.match_info["id"]))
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
