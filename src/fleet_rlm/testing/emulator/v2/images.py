"""The control plane's `/images`, and their build logs as Server-Sent Events."""

import asyncio
import base64
import contextlib

from aiohttp import web
from daytona.v2._gen import api

from fleet_rlm.testing.emulator.images import Image
from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2.wire import encode, page, read, reply
from fleet_rlm.testing.emulator.wire import CLOUD, FAULTS, Json, number, origin, require_supported, timestamp

_LOG_CHUNK_BYTES = 20
"""Chunks are not lines."""

routes = web.RouteTableDef()


@routes.post("/images")
async def _create(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    body = await read(request, api.CreateImageRequest)
    require_supported(body, ("source", "dockerfile", "name", "region_id"))
    if ("source" in body) == ("dockerfile" in body):
        raise Refusal("BAD_REQUEST", "exactly one of source and dockerfile is required")
    if body.get("name", "").startswith(("img_", "snap_", "sbx_", "vol_", "fn_")):
        raise Refusal("IMAGE_NAME_RESERVED", "a name may not start like an id")
    if "source" in body:
        require_supported([body["source"]["type"]], ["registry"])
        image = cloud.images.pull(body["source"]["ref"], body.get("name"))
    else:
        image = cloud.images.build(body["dockerfile"], body.get("name"))
    return reply(api.AsyncOperation, {"id": image.id, "status": "pending"}, 202)


@routes.get("/images/{id}")
async def _get(request: web.Request) -> web.Response:
    image = _find(request)
    if "wait" in request.query:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(number(request, "timeout_ms", 30_000) / 1000):
                async for _ in image.follow_log():
                    pass
    return reply(api.Image, _describe(request, image))


@routes.get("/images/search")
async def _search(request: web.Request) -> web.Response:
    query = request.query
    require_supported(query, ("name", "anonymous", "platform", "limit", "cursor"))
    found = {
        image.number: _describe(request, image)
        for image in request.app[CLOUD].images.all
        if query.get("name", image.name) == image.name
        and (image.name or query.get("anonymous") == "true")
        and query.get("platform", "false") in ("any", "false" if image.reference else "true")
    }
    return reply(api.ImageSearchPage, page(request, "images", found))


@routes.delete("/images/{id}")
async def _delete(request: web.Request) -> web.Response:
    cloud = request.app[CLOUD]
    image = _find(request)
    if any(sandbox.source is image for sandbox in cloud.running):
        raise Refusal("CONFLICT", f"image {image.id} is in use by a sandbox")
    cloud.images.delete(image)
    return web.Response(status=204)


@routes.get("/images/{id}/build-logs-url")
async def _locate_log(request: web.Request) -> web.Response:
    image = _find(request)
    return reply(api.BuildLogsUrl, {"url": f"{origin(request)}/build-logs/images/{image.id}"})


@routes.get("/build-logs/images/{id}")
async def _follow_log(request: web.Request) -> web.StreamResponse:
    image = _find(request)
    sent, log = number(request, "cursor", 0), b""

    def next_chunk() -> bytes:
        nonlocal sent
        start, sent = sent, min(sent + _LOG_CHUNK_BYTES, len(log))
        data = base64.b64encode(log[start:sent]).decode()
        body = encode(api.BuildLogChunk, {"data_base64": data, "start_offset": str(start), "next_offset": str(sent)})
        return f"event: log\nid: {sent}\ndata: {body}\n\n".encode()

    def done() -> bytes:
        body = encode(api.BuildLogDone, {"status": image.status, "reason": "terminal", "output_complete": True})
        return f"event: done\ndata: {body}\n\n".encode()

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    async with request.app[FAULTS].stream(request, response) as stream:
        async for line in image.follow_log():
            log += f"{line}\n".encode()
            while sent < len(log):
                await stream.send(next_chunk)
        await stream.send(done)
    return response


def _find(request: web.Request) -> Image:
    return request.app[CLOUD].images.get(request.match_info["id"])


def _describe(request: web.Request, image: Image) -> Json:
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
        "default": image.reference is None and image.name == request.app[CLOUD].images.default,
        "deprecated": False,
        "class": "linux",
        "format_version": 2,
        "format_outdated": False,
        "region_id": "earth",
        "region_ids": ["earth"],
        "created_at": timestamp(image.created_at),
        "updated_at": timestamp(image.created_at),
    }
