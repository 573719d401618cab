"""The control plane's `/images`."""

import asyncio
import contextlib

from aiohttp import web
from daytona.v2._gen.api.models.async_operation import AsyncOperation
from daytona.v2._gen.api.models.create_image_request import CreateImageRequest
from daytona.v2._gen.api.models.image import Image as ImageBody
from daytona.v2._gen.api.models.image_search_page import ImageSearchPage

from fleet_rlm.testing.emulator.cloud import Cloud
from fleet_rlm.testing.emulator.images import Image
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2.wire import Json, number, page, read, reply, require_supported, timestamp


class ImageRoutes:
    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self._images = cloud.images

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/images", self.create),
            web.get("/images/search", self.search),
            web.get("/images/{id}", self.get),
            web.delete("/images/{id}", self.delete),
        ]

    async def create(self, request: web.Request) -> web.Response:
        body = await read(request, CreateImageRequest)
        require_supported(body, ("source", "dockerfile", "name", "region_id"))
        if ("source" in body) == ("dockerfile" in body):
            raise Refusal("BAD_REQUEST", "exactly one of source and dockerfile is required")
        if body.get("name", "").startswith(("img_", "snap_", "sbx_", "vol_", "fn_")):
            raise Refusal("IMAGE_NAME_RESERVED", "a name may not start like an id")
        if "source" in body:
            require_supported([body["source"]["type"]], ["registry"])
            image = self._images.pull(body["source"]["ref"], body.get("name"))
        else:
            image = self._images.build(body["dockerfile"], body.get("name"))
        return reply(AsyncOperation, {"id": image.id, "status": "pending"}, 202)

    async def get(self, request: web.Request) -> web.Response:
        image = self._images.get(request.match_info["id"])
        if "wait" in request.query:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(number(request, "timeout_ms", 30_000) / 1000):
                    async for _ in image.follow_log():
                        pass
        return reply(ImageBody, self._describe(image))

    async def search(self, request: web.Request) -> web.Response:
        query = request.query
        require_supported(query, ("name", "anonymous", "platform", "limit", "cursor"))
        found = {
            image.number: self._describe(image)
            for image in self._images.all
            if query.get("name", image.name) == image.name
            and (image.name or query.get("anonymous") == "true")
            and query.get("platform", "false") in ("any", "false" if image.reference else "true")
        }
        return reply(ImageSearchPage, page(request, "images", found))

    async def delete(self, request: web.Request) -> web.Response:
        image = self._images.get(request.match_info["id"])
        if any(sandbox.source is image for sandbox in self._cloud.running):
            raise Refusal("CONFLICT", f"image {image.id} is in use by a sandbox")
        self._images.delete(image.id)
        return web.Response(status=204)

    def _describe(self, image: Image) -> Json:
        return {
            "id": image.id,
            "name": image.name,
            "status": image.status,
            "error": image.error,
            "source": {"type": "registry", "ref": image.reference} if image.reference and not image.building else None,
            "origin": "dockerfile" if image.building else "registry",
            "anonymous": image.name is None,
            "retention": "permanent" if image.name else "idle",
            "platform": image.reference is None,
            "default": image.reference is None and image.name == self._images.default,
            "deprecated": False,
            "class": "linux",
            "format_version": 2,
            "format_outdated": False,
            "region_id": "earth",
            "region_ids": ["earth"],
            "created_at": timestamp(image.created_at),
            "updated_at": timestamp(image.created_at),
        }
