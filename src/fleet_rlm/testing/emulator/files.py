"""The toolbox's `/files` in both APIs. Contents pass through in chunks."""

import os
import re
import shutil

from aiohttp import BodyPartReader, web

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.wire import SANDBOX

_V2, _V0 = "/toolbox/{toolbox}/files", "/api/toolbox/{sandbox}/files"
_CHUNK_BYTES = 2**18

v2_routes, v0_routes = web.RouteTableDef(), web.RouteTableDef()


@v2_routes.get(f"{_V2}/download")
@v0_routes.get(f"{_V0}/download")
async def _download(request: web.Request) -> web.StreamResponse:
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


@v2_routes.post(f"{_V2}/upload")
async def _upload(request: web.Request) -> web.Response:
    part = await (await request.multipart()).next() if request.content_type == "multipart/form-data" else None
    if not isinstance(part, BodyPartReader) or part.name != "file":
        raise Refusal("BAD_REQUEST", "the body must be a multipart form with the field `file`")
    await _save(request, part, request.query.get("path", ""), atomic=request.query.get("atomic") == "true")
    return web.Response()


@v2_routes.delete(_V2)
async def _delete(request: web.Request) -> web.Response:
    request[SANDBOX].disk.remove(request.query.get("path", ""), recursive=request.query.get("recursive") == "true")
    return web.Response(status=204)


@v0_routes.post(f"{_V0}/bulk-upload")
async def _upload_in_place(request: web.Request) -> web.Response:
    if request.content_type != "multipart/form-data":
        raise Refusal("BAD_REQUEST", "the body must be a multipart form")
    paths: dict[str, str] = {}
    async for part in await request.multipart():
        field = re.fullmatch(r"files\[(\d+)\]\.(path|file)", getattr(part, "name", None) or "")
        if not (field and isinstance(part, BodyPartReader)):
            raise Refusal("BAD_REQUEST", "the fields are files[i].path and files[i].file")
        if field[2] == "path":
            paths[field[1]] = await part.text()
            continue
        try:
            await _save(request, part, paths.get(field[1], ""), atomic=False)
        except Refusal as refusal:
            return web.json_response({"errors": [str(refusal)]}, status=400)
    return web.Response()


@v0_routes.post(f"{_V0}/move")
async def _move(request: web.Request) -> web.Response:
    disk = request[SANDBOX].disk
    source, destination = request.query.get("source", ""), request.query.get("destination", "")
    with disk.read(source) as old:
        if disk.host_path(destination).exists():
            raise Refusal("CONFLICT", "destination already exists")
        with disk.write(destination, atomic=True) as new:
            shutil.copyfileobj(old, new)
    disk.remove(source, recursive=False)
    return web.Response()


async def _save(request: web.Request, part: BodyPartReader, path: str, *, atomic: bool) -> None:
    with request[SANDBOX].disk.write(path, atomic=atomic) as file:
        while not part.at_eof():
            file.write(await part.read_chunk(_CHUNK_BYTES))
