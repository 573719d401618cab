"""What the routes of both APIs do alike."""

import json
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from enum import Enum
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from fleet_rlm.testing.emulator.cloud import Cloud, Sandbox
from fleet_rlm.testing.emulator.faults import Faults
from fleet_rlm.testing.emulator.refusal import Refusal

Json = dict[str, Any]

CLOUD = web.AppKey("cloud", Cloud)
FAULTS = web.AppKey("faults", Faults)
SANDBOX = web.RequestKey("sandbox", Sandbox)
"""The running sandbox that a toolbox request is for."""


def reject_unknown(parsed: object, raw: Any, where: str) -> None:
    """Raise `ValueError` for an unknown key or enum value, which the SDKs' models let by."""
    parsed = getattr(parsed, "actual_instance", parsed)  # The chosen branch of a `oneOf`.
    if isinstance(parsed, Enum):
        if parsed.name == "UNKNOWN_DEFAULT_OPEN_API":
            raise ValueError(f"{where}: unknown value {raw!r}")
    elif isinstance(parsed, list):
        for item, raw_item in zip(parsed, raw, strict=True):
            reject_unknown(item, raw_item, where)
    elif isinstance(parsed, BaseModel):
        names = {field.serialization_alias or name: name for name, field in type(parsed).model_fields.items()}
        for key, value in raw.items():
            if key not in names or key == "additional_properties":
                raise ValueError(f"{where}: unknown field {key!r}")
            if value is not None:
                reject_unknown(getattr(parsed, names[key]), value, f"{where}.{key}")


def require_supported(given: Iterable[str], supported: Collection[str]) -> None:
    """Answer 501 to an option that the emulator would otherwise ignore."""
    if others := sorted(set(given) - set(supported)):
        raise Refusal("NOT_IMPLEMENTED", f"the emulator does not implement {', '.join(others)}")


def turned_on(options: Json) -> list[str]:
    """The options that are neither empty, zero nor false."""
    return [key for key, value in options.items() if value]


def without_nulls(body: Json) -> Json:
    """A null means the same as a key that is left out."""
    return {key: value for key, value in body.items() if value is not None}


def number(request: web.Request, name: str, default: int) -> int:
    """A whole number from the query."""
    text = request.query.get(name, str(default))
    if not text.isdecimal():
        raise Refusal("BAD_REQUEST", f"{name} must be a whole number, not {text!r}")
    return int(text)


def labelled(request: web.Request) -> dict[int, Sandbox]:
    """The sandboxes that have the query's labels, by their place among all that were ever made."""
    try:
        labels = json.loads(request.query.get("labels", "{}")).items()
    except (ValueError, AttributeError):
        raise Refusal("BAD_REQUEST", "labels must be a JSON object") from None
    sandboxes = request.app[CLOUD].sandboxes.values()
    return {place: sandbox for place, sandbox in enumerate(sandboxes) if labels <= sandbox.labels.items()}


def origin(request: web.Request) -> str:
    """The address that the client used, so that one behind a proxy keeps going through it."""
    return f"{request.scheme}://{request.host}"


def timestamp(seconds: float) -> str:
    """A time as Daytona writes it."""
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
