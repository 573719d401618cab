"""The control plane's `/volumes`: object stores, which take a moment to become ready."""

import time

import daytona_api_client_async as models
from aiohttp import web

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.wire import API, read, reply
from fleet_rlm.testing.emulator.v2.wire import Json, timestamp
from fleet_rlm.testing.emulator.volumes import Volume

_MAX_VOLUMES = 100
_PROVISIONING_SECONDS = 0.04


class VolumeRoutes:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(f"{API}/volumes", self.create),
            web.get(f"{API}/volumes", self.search),
            web.get(f"{API}/volumes/by-name/{{id}}", self.get),
            web.delete(f"{API}/volumes/{{id}}", self.delete),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await read(request, models.CreateVolume)
        if len(self._cloud.volumes.all) >= _MAX_VOLUMES:
            raise Refusal("FORBIDDEN", f"Volume quota exceeded. Maximum allowed: {_MAX_VOLUMES}")
        try:
            volume = self._cloud.volumes.create(body["name"], object_store=True)
        except Refusal as taken:
            raise Refusal("BAD_REQUEST", str(taken)) from None
        return reply(models.VolumeDto, _describe(volume))

    async def search(self, request: web.Request) -> web.Response:
        return reply(models.VolumeDto, [_describe(volume) for volume in self._cloud.volumes.all])

    async def get(self, request: web.Request) -> web.Response:
        return reply(models.VolumeDto, _describe(self._cloud.volumes.get(request.match_info["id"])))

    async def delete(self, request: web.Request) -> web.Response:
        self._cloud.delete_volume(self._cloud.volumes.get(request.match_info["id"]))
        return web.Response()

    def mountable(self, volume_id: str) -> Volume:
        volume = self._cloud.volumes.get(volume_id)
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
