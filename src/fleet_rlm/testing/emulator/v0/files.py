"""The toolbox's `/files`. Contents pass through in chunks."""

import re
import shutil

from aiohttp import BodyPartReader, web

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v0.wire import TOOLBOX
from fleet_rlm.testing.emulator.v2.access import SANDBOX
from fleet_rlm.testing.emulator.v2.files import FileRoutes as V2FileRoutes

_CHUNK_BYTES = 2**18


class FileRoutes:
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(f"{TOOLBOX}/files/bulk-upload", self.upload),
            web.post(f"{TOOLBOX}/files/move", self.move),
            web.get(f"{TOOLBOX}/files/download", V2FileRoutes().download),
        ]

    async def upload(self, request: web.Request) -> web.Response:
        """It writes in place."""
        if request.content_type != "multipart/form-data":
            raise Refusal("BAD_REQUEST", "the body must be a multipart form")
        paths: dict[str, str] = {}
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or not (
                field := re.fullmatch(r"files\[(\d+)\]\.(path|file)", part.name or "")
            ):
                raise Refusal("BAD_REQUEST", "the fields are files[i].path and files[i].file")
            if field[2] == "path":
                paths[field[1]] = await part.text()
                continue
            try:
                with request[SANDBOX].disk.write(paths.get(field[1], ""), atomic=False) as file:
                    while not part.at_eof():
                        file.write(await part.read_chunk(_CHUNK_BYTES))
            except Refusal as refusal:
                return web.json_response({"errors": [str(refusal)]}, status=400)
        return web.Response()

    async def move(self, request: web.Request) -> web.Response:
        disk = request[SANDBOX].disk
        source, destination = (request.query.get(name, "") for name in ("source", "destination"))
        with disk.read(source) as old:
            if disk.host_path(destination).exists():
                raise Refusal("CONFLICT", "destination already exists")
            with disk.write(destination, atomic=True) as new:
                shutil.copyfileobj(old, new)
        disk.remove(source, recursive=False)
        return web.Response()
