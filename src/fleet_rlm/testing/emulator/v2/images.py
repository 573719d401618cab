"""The control plane's `/images`."""

from aiohttp import web
from daytona.v2._gen.api.models.async_operation import AsyncOperation
from daytona.v2._gen.api.models.create_image_request import CreateImageRequest
from daytona.v2._gen.api.models.image import Image as ImageBody
from daytona.v2._gen.api.models.image_search_page import ImageSearchPage

from fleet_rlm.testing.emulator.images import Image, Images
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2.wire import Json, page, read, reply, require_supported, timestamp


class ImageRoutes:
    def __init__(self, images: Images) -> None:
        self._images = images

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/images", self.pull),
            web.get("/images/search", self.search),
            web.get("/images/{id}", self.get),
            web.delete("/images/{id}", self.delete),
        ]

    async def pull(self, request: web.Request) -> web.Response:
        body = await read(request, CreateImageRequest)
        require_supported(body, ("source", "name", "region_id"))
        if "source" not in body:
            raise Refusal("BAD_REQUEST", "a source is required")
        require_supported([body["source"]["type"]], ["registry"])
        image = self._images.pull(body["source"]["ref"], body.get("name"))
        return reply(AsyncOperation, {"id": image.id, "status": "pending"}, 202)

    async def get(self, request: web.Request) -> web.Response:
        return reply(ImageBody, self._describe(self._images.get(request.match_info["id"])))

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
        self._images.delete(request.match_info["id"])
        return web.Response(status=204)

    def _describe(self, image: Image) -> Json:
        return {
            "id": image.id,
            "name": image.name,
            "status": image.status,
            "error": image.error,
            "source": {"type": "registry", "ref": image.reference} if image.reference else None,
            "origin": "registry",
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
