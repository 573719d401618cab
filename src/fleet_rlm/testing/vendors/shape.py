"""What sets one API apart from the others."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from email.message import Message
from typing import Any

from fleet_rlm.testing.replies import Answer

Json = dict[str, Any]


@dataclass(frozen=True)
class Received:
    """An HTTP request, as it came."""

    path: str
    headers: Message
    """Their names have no case."""
    body: Any
    """`None` if it was not JSON."""


@dataclass(frozen=True)
class Block:
    """A piece of a prompt. A cached prefix ends where one does."""

    role: str
    """`"tools"` for a tool's definition, which is no part of the prompt's text."""
    text: str
    hidden: str = ""
    """What else must be the same for the cache, such as a call's arguments."""
    marked: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Prompt:
    """What a request asks, in no vendor's shape."""

    model: str
    blocks: list[Block]
    thinks: bool
    streams: bool


@dataclass(frozen=True)
class Usage:
    """The tokens of one request."""

    input: int
    """With the tokens that were read from the cache or written to it."""
    output: int
    cache_read: int
    cache_written: int


@dataclass(frozen=True)
class Failure:
    """An error response."""

    status: int
    body: Json
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Api:
    """One API, as a row of functions that the server calls."""

    vendor: str
    """DSPy's prefix for its models."""
    base: str
    path: str
    """A pattern for the whole path."""
    read: Callable[[Received], Prompt]
    objections: Callable[[Received, Prompt], Iterator[Failure]]
    """Why the vendor would refuse the request."""
    whole: Callable[[Prompt, Answer, Usage], Json]
    stream: Callable[[Received, Prompt, Answer, Usage], Iterable[Json | str]]
    error: Callable[[int, str], Failure]
    rate_limit: Callable[[str, float], Failure]
    caches_only_marks: bool = False
    environment: dict[str, str] = field(default_factory=dict)


def tool_blocks(body: Json) -> list[Block]:
    """A block for each tool that the request defines."""
    return [
        Block("tools", json.dumps({**tool, "cache_control": None}), marked=bool(tool.get("cache_control")))
        for tool in body.get("tools") or ()
    ]


def as_parts(content: str | list[Json] | None) -> list[Json]:
    """A message's content as a list, which may have been given as text."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def version(model: str, family: str) -> tuple[int, int]:
    """(5, 4) for `gpt-5.4-mini` in the family `gpt`, and (0, 0) in another. A date is no minor version."""
    match = re.match(rf"(?:{family})-(\d+)(?:[.-](\d\d?)\b)?", model)
    return (int(match[1]), int(match[2] or 0)) if match else (0, 0)
