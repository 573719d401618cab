"""Bodies, pages and errors. Every body, in or out, is checked against the SDK's own generated model."""

import json
from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from enum import Enum
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from daytona.v2 import codes
from daytona.v2._gen.api.models.error_body import ErrorBody
from daytona.v2._gen.toolbox.models.error_envelope import ErrorEnvelope
from pydantic import BaseModel, ValidationError

from fleet_rlm.testing.emulator.refusal import Refusal

Json = dict[str, Any]


def check(model: type[BaseModel], body: object) -> None:
    """Raise `ValueError` unless the body fits. The models let unknown keys and enum values by, and this does not."""
    try:
        _reject_unknown(model.model_validate(body), body, model.__name__)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, [model.__name__, *problem['loc']]))}: {problem['msg']}") from None


def _reject_unknown(parsed: object, raw: Any, where: str) -> None:
    parsed = getattr(parsed, "actual_instance", parsed)  # The chosen branch of a `oneOf`.
    if isinstance(parsed, Enum):
        if parsed.name == "UNKNOWN_DEFAULT_OPEN_API":
            raise ValueError(f"{where}: unknown value {raw!r}")
    elif isinstance(parsed, list):
        for item, raw_item in zip(parsed, raw, strict=True):
            _reject_unknown(item, raw_item, where)
    elif isinstance(parsed, BaseModel):
        names = {field.alias or name: name for name, field in type(parsed).model_fields.items()}
        for key, value in raw.items():
            if key not in names or key == "additional_properties":
                raise ValueError(f"{where}: unknown field {key!r}")
            if value is not None:
                _reject_unknown(getattr(parsed, names[key]), value, f"{where}.{key}")


def require_supported(given: Iterable[str], supported: Collection[str]) -> None:
    if others := sorted(set(given) - set(supported)):
        raise Refusal("NOT_IMPLEMENTED", f"the emulator does not implement {', '.join(others)}")


async def read(request: web.Request, model: type[BaseModel]) -> Json:
    """The request's body, without its nulls."""
    try:
        body = json.loads(await request.read() or "{}")
        check(model, body)
    except ValueError as error:
        raise Refusal("BAD_REQUEST", str(error)) from None
    return _without_nulls(body)


def encode(model: type[BaseModel], body: Json) -> str:
    body = _without_nulls(body)
    check(model, body)
    return json.dumps(body)


def reply(model: type[BaseModel], body: Json, status: int = 200) -> web.Response:
    return web.json_response(text=encode(model, body), status=status)


def number(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not text.isdecimal():
        raise Refusal("BAD_REQUEST", f"{name} must be a whole number, not {text!r}")
    return int(text)


def page(request: web.Request, name: str, items: Mapping[int, Json]) -> Json:
    """One page of search results. Their keys rise and never change, so a deletion between pages hides nothing."""
    start, limit = number(request, "cursor", 0), min(number(request, "limit", 0) or 50, 100)
    rest = [{**item, "cursor": str(key + 1)} for key, item in items.items() if key >= start]
    next_cursor = rest[limit - 1]["cursor"] if len(rest) > limit else None
    return {name: rest[:limit], "next_cursor": next_cursor, "total": len(items), "total_relation": "eq"}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


@web.middleware
async def word_refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
        refusal = Refusal(HTTPStatus(error.status).name, f"the emulator has no {request.method} {request.path}")
    except Refusal as error:
        refusal = error
    body, status = {"code": refusal.code, "message": str(refusal)}, codes.CODE_STATUS[refusal.code]
    if "toolbox" not in request.match_info:
        return reply(ErrorBody, {**body, "source": "DAYTONA_API", **refusal.details}, status)
    from_proxy = refusal.code in {*codes.PROXY_ERROR_CODES, "UNAUTHORIZED", "NOT_FOUND"}
    body["source"] = "DAYTONA_PROXY" if from_proxy else "DAYTONA_DAEMON"
    check(ErrorEnvelope, body)  # Its model leaves out the details, which the SDK reads all the same.
    return web.json_response({**body, **refusal.details}, status=status)


def _without_nulls(body: Json) -> Json:
    return {key: value for key, value in body.items() if value is not None}
