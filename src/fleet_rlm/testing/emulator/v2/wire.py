"""Bodies, pages and errors. Every body, in or out, is checked against the SDK's own generated model."""

import json
from collections.abc import Mapping

from aiohttp import web
from daytona.v2 import codes
from daytona.v2._gen import api, toolbox
from pydantic import BaseModel, ValidationError

from fleet_rlm.testing.emulator.refusal import Refusal
from fleet_rlm.testing.emulator.wire import Json, number, reject_unknown, without_nulls

TOOLBOX = "/toolbox/{toolbox}"


def check(model: type[BaseModel], body: object) -> None:
    """Raise `ValueError` unless the body fits."""
    try:
        reject_unknown(model.model_validate(body), body, model.__name__)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, [model.__name__, *problem['loc']]))}: {problem['msg']}") from None


async def read(request: web.Request, model: type[BaseModel]) -> Json:
    """The request's body, without its nulls."""
    try:
        body = json.loads(await request.read() or "{}")
        check(model, body)
    except ValueError as error:
        raise Refusal("BAD_REQUEST", str(error)) from None
    return without_nulls(body)


def encode(model: type[BaseModel], body: Json) -> str:
    """The body as JSON, checked and without its nulls."""
    body = without_nulls(body)
    check(model, body)
    return json.dumps(body)


def reply(model: type[BaseModel], body: Json, status: int = 200) -> web.Response:
    """A response with that JSON."""
    return web.json_response(text=encode(model, body), status=status)


def page(request: web.Request, name: str, items: Mapping[int, Json]) -> Json:
    """One page of search results. Their keys rise and never change, so a deletion between pages hides nothing."""
    start, limit = number(request, "cursor", 0), min(number(request, "limit", 0) or 50, 100)
    rest = [{**item, "cursor": str(key + 1)} for key, item in items.items() if key >= start]
    next_cursor = rest[limit - 1]["cursor"] if len(rest) > limit else None
    return {name: rest[:limit], "next_cursor": next_cursor, "total": len(items), "total_relation": "eq"}


def refuse(request: web.Request, refusal: Refusal) -> web.Response:
    """An error from the control plane, the proxy or the daemon, whichever would have sent it."""
    body, status = {"code": refusal.code, "message": str(refusal)}, codes.CODE_STATUS[refusal.code]
    if "toolbox" not in request.match_info:
        return reply(api.ErrorBody, {**body, "source": "DAYTONA_API", **refusal.details}, status)
    from_proxy = refusal.code in {*codes.PROXY_ERROR_CODES, "UNAUTHORIZED", "NOT_FOUND"}
    body["source"] = "DAYTONA_PROXY" if from_proxy else "DAYTONA_DAEMON"
    check(toolbox.ErrorEnvelope, body)  # Its model leaves out the details, which the SDK reads all the same.
    return web.json_response({**body, **refusal.details}, status=status)
