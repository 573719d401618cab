"""The toolbox's `/files`. Contents pass through in chunks."""

import os

from aiohttp import BodyPartReader, web

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2.access import SANDBOX, TOOLBOX

_CHUNK_BYTES = 2**18


class FileRoutes:
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(f"{TOOLBOX}/files/upload", self.upload),
            web.get(f"{TOOLBOX}/files/download", self.download),
            web.delete(f"{TOOLBOX}/files", self.delete),
        ]

    async def upload(self, request: web.Request) -> web.Response:
        part = await (await request.multipart()).next() if request.content_type == "multipart/form-data" else None
        if not isinstance(part, BodyPartReader) or part.name != "file":
            raise Refusal("BAD_REQUEST", "the body must be a multipart form with the field `file`")
        atomic = request.query.get("atomic") == "true"
        with request[SANDBOX].disk.write(request.query.get("path", ""), atomic=atomic) as file:
            while not part.at_eof():
                file.write(await part.read_chunk(_CHUNK_BYTES))
        return web.Response()

    async def download(self, request: web.Request) -> web.StreamResponse:
        with request[SANDBOX].disk.read(request.query.get("path", "")) as file:
            response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
            response.content_length = left = os.fstat(file.fileno()).st_size
            await response.prepare(request)
            while chunk := file.read(min(left, _CHUNK_BYTES)):
                await response.write(chunk)
                left -= len(chunk)
        if left:  # The file shrank, and the client would wait for the rest.
            response.force_close()
        return response

    async def delete(self, request: web.Request) -> web.Response:
        request[SANDBOX].disk.remove(request.query.get("path", ""), recursive=request.query.get("recursive") == "true")
        return web.Response(status=204)
