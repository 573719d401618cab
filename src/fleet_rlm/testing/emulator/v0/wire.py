"""Bodies and errors. Every body, in or out, is checked against the SDK's own generated model."""

import json
from enum import Enum
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.v2.wire import Json

API = "/api"
TOOLBOX = f"{API}/toolbox/{{sandbox}}"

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
    """Raise `ValueError` unless the body fits. The models let unknown keys and enum values by, and this does not."""
    if not isinstance(body, dict):
        raise ValueError(f"{model.__name__} must be an object")
    _reject_unknown(model.from_dict(body), model.__name__)


def _reject_unknown(parsed: object, where: str) -> None:
    if isinstance(parsed, Enum) and parsed.name == "UNKNOWN_DEFAULT_OPEN_API":
        raise ValueError(f"{where}: unknown value")
    if isinstance(parsed, list):
        for item in parsed:
            _reject_unknown(item, where)
    elif isinstance(parsed, BaseModel):
        for name, value in parsed:
            if name == "additional_properties" and value:
                raise ValueError(f"{where}: unknown field {next(iter(value))!r}")
            _reject_unknown(value, f"{where}.{name}")


async def read(request: web.Request, model: type[BaseModel]) -> Json:
    """The request's body, without its nulls."""
    try:
        body = json.loads(await request.read())
        check(model, body)
    except (ValueError, TypeError) as error:
        raise Refusal("BAD_REQUEST", str(error)) from None
    return {key: value for key, value in body.items() if value is not None}


def reply(model: type[BaseModel], body: Json | list[Json], status: int = 200) -> web.Response:
    for item in body if isinstance(body, list) else [body]:
        check(model, item)
    return web.json_response(body, status=status)


def refuse(refusal: Refusal) -> web.Response:
    """The last public server sends no code and no source."""
    status = 404 if refusal.code.endswith("NOT_FOUND") else _STATUSES.get(refusal.code, 400)
    return web.json_response({"statusCode": status, "message": str(refusal)}, status=status)


def address(request: web.Request) -> str:
    """From the request, so that a client behind a proxy keeps going through it."""
    return f"{request.scheme}://{request.host}{API}"
