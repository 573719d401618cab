"""Bodies and errors. Every body, in or out, is checked against the SDK's own generated model."""

import json
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.wire import Json, origin, reject_unknown, without_nulls

TOOLBOX = "/api/toolbox/{sandbox}"

_STATUSES = {
    "UNAUTHORIZED": 401,
    "FORBIDDEN": 403,
    "FILE_ACCESS_DENIED": 403,
    "CONFLICT": 409,
    "IMAGE_NAME_TAKEN": 409,
    "GONE": 410,
    "INTERNAL": 500,
    "NOT_IMPLEMENTED": 501,
    "SERVICE_UNAVAILABLE": 503,
}


def check(model: Any, body: object) -> None:
    """Raise `ValueError` unless the body fits."""
    if not isinstance(body, dict):
        raise ValueError(f"{model.__name__} must be an object")
    reject_unknown(model.from_dict(body), body, model.__name__)


async def read(request: web.Request, model: type[BaseModel]) -> Json:
    """The request's body, without its nulls."""
    try:
        body = json.loads(await request.read())
        check(model, body)
    except (ValueError, TypeError) as error:
        raise Refusal("BAD_REQUEST", str(error)) from None
    return without_nulls(body)


def reply(model: type[BaseModel], body: Json | list[Json], status: int = 200) -> web.Response:
    """A response with the body, checked."""
    for item in body if isinstance(body, list) else [body]:
        check(model, item)
    return web.json_response(body, status=status)


def refuse(refusal: Refusal) -> web.Response:
    """An error as its status and message: the last public server sends no code and no source."""
    status = 404 if refusal.code.endswith("NOT_FOUND") else _STATUSES.get(refusal.code, 400)
    return web.json_response({"statusCode": status, "message": str(refusal)}, status=status)


def address(request: web.Request) -> str:
    """This API's root, as the client reaches it."""
    return f"{origin(request)}/api"
