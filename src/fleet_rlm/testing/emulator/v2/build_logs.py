"""An image's build log, as Server-Sent Events."""

import base64

from aiohttp import web
from daytona.v2._gen.api import BuildLogChunk, BuildLogDone, BuildLogsUrl

from fleet_rlm.testing.emulator.faults import Faults
from fleet_rlm.testing.emulator.images import Images
from fleet_rlm.testing.emulator.v2.wire import encode, number, reply

_CHUNK_BYTES = 20
"""Chunks are not lines."""


class BuildLogRoutes:
    def __init__(self, images: Images, faults: Faults) -> None:
        self._images = images
        self._faults = faults

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/images/{id}/build-logs-url", self.locate), web.get("/build-logs/images/{id}", self.follow)]

    async def locate(self, request: web.Request) -> web.Response:
        image = self._images.get(request.match_info["id"])
        return reply(BuildLogsUrl, {"url": f"{request.scheme}://{request.host}/build-logs/images/{image.id}"})

    async def follow(self, request: web.Request) -> web.StreamResponse:
        image = self._images.get(request.match_info["id"])
        sent, log = number(request, "cursor", 0), b""

        def next_chunk() -> bytes:
            nonlocal sent
            start, sent = sent, min(sent + _CHUNK_BYTES, len(log))
            data = base64.b64encode(log[start:sent]).decode()
            body = encode(BuildLogChunk, {"data_base64": data, "start_offset": str(start), "next_offset": str(sent)})
            return f"event: log\nid: {sent}\ndata: {body}\n\n".encode()

        def done() -> bytes:
            body = encode(BuildLogDone, {"status": image.status, "reason": "terminal", "output_complete": True})
            return f"event: done\ndata: {body}\n\n".encode()

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        async with self._faults.stream(request, response) as stream:
            async for line in image.follow_log():
                log += f"{line}\n".encode()
                while sent < len(log):
                    await stream.send(next_chunk)
            await stream.send(done)
        return response
