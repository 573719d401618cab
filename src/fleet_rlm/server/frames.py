"""What a client may send on the chat socket. `docs/websocket.md` is the reference."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fleet_rlm.runtime.agent.state import Mode
from fleet_rlm.server.errors import ApiError, checked
from fleet_rlm.server.units import in_units

_NAME_CHARACTERS = 200
Name = Annotated[str, Field(max_length=_NAME_CHARACTERS)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Frame(_Strict):
    request_id: Name | None = None


class Message(_Frame):
    """Start a turn. Without `session_id`, start a conversation too."""

    type: Literal["message"]
    content: str
    session_id: Name | None = None
    execution_mode: Mode | None = None
    repo_url: Annotated[str, Field(max_length=4096)] | None = None
    repo_ref: Name | None = None


class Command(_Frame):
    """Call a tool, or `resolve_hitl`."""

    type: Literal["command"]
    session_id: Name
    command: Name
    args: dict[str, Any] = {}


class Cancel(_Frame):
    """Stop a conversation's turn and commands."""

    type: Literal["cancel"]
    session_id: Name


class Resume(_Frame):
    """Follow a turn from the event after the one with this id."""

    type: Literal["resume"]
    session_id: Name
    after: Annotated[Name, Field(pattern=r"^[^.]+\.[0-9]{1,9}$")]


class Watch(_Frame):
    """Ask for a `changed` frame whenever one of the user's conversations changes."""

    type: Literal["watch"]


class Resolution(_Strict):
    """The `args` of `resolve_hitl`."""

    request_id: Name
    approved: bool
    answer: str = ""


Frame = Message | Command | Cancel | Resume | Watch
_TYPES: dict[str, type[Frame]] = {
    "message": Message,
    "command": Command,
    "cancel": Cancel,
    "resume": Resume,
    "watch": Watch,
}


def decode(text: str | None, max_bytes: int) -> dict[str, Any]:
    """A frame's JSON object, not yet checked."""
    if text and len(text.encode()) > max_bytes:
        raise ApiError(413, "too_large", f"A frame may have {in_units(max_bytes)}. Upload long text as a file.")
    try:
        data = json.loads(text or "")
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise ApiError(400, "invalid_json", "A frame must be one JSON object, sent as text.")
    return data


def echo(data: dict[str, Any]) -> dict[str, str | None]:
    """The ids that go back in the answer to a frame, even to a wrong one."""
    ids = {name: data.get(name) for name in ("request_id", "session_id")}
    return {name: value[:_NAME_CHARACTERS] if isinstance(value, str) else None for name, value in ids.items()}


def parse(data: dict[str, Any]) -> Frame:
    """The frame of the type that it names, checked."""
    if not isinstance(kind := data.get("type"), str) or kind not in _TYPES:
        raise ApiError(400, "unknown_type", f"type must be one of {', '.join(_TYPES)}.")
    return checked(_TYPES[kind], data)
