"""Anthropic's Messages API."""

import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from fleet_rlm.testing.replies import Answer, tokens
from fleet_rlm.testing.vendors import shape
from fleet_rlm.testing.vendors.shape import Block, Failure, Json, Prompt, Received, Usage, as_parts, version

_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "tool_call": "tool_use", "length": "max_tokens", "content_filter": "refusal"}
_MOST_MARKS = 4
# The first version of each family that has the rule.
_NO_FORCED_TOOL = {"claude-opus": (5, 5), "claude-sonnet": (5, 5), "claude-fable": (5, 1), "claude-mythos": (5, 1)}
_ONLY_ADAPTIVE_THINKING = {"claude-opus": (5, 5), "claude-fable": (5, 0)}


def _error(status: int, message: str) -> Failure:
    kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return Failure(status, {"type": "error", "error": {"type": kind, "message": message}})


def _rate_limit(model: str, seconds: float) -> Failure:
    message = (
        f"This request would exceed your organization's rate limit of 30,000 input tokens per minute (model: {model}). "
        "Reduce the prompt length or the maximum tokens requested, or try again later."
    )
    return replace(_error(429, message), headers={"retry-after": f"{seconds:g}"})


def _text(part: Json) -> str:
    if part["type"] == "tool_result":
        return "".join(map(_text, as_parts(part.get("content"))))
    return str(part.get("text", "[tool_call]" if part["type"] == "tool_use" else f"[{part['type']}]"))


def _read(request: Received) -> Prompt:
    body = request.body
    blocks = shape.tool_blocks(body) + [
        Block(message["role"], _text(part), json.dumps(part | {"cache_control": None}), bool(part.get("cache_control")))
        for message in [{"role": "system", "content": body.get("system")}, *body["messages"]]
        for part in as_parts(message["content"])
    ]
    if body.get("cache_control"):  # On the request itself, it marks the last block.
        blocks[-1] = replace(blocks[-1], marked=True)
    thinks = _type(body, "thinking") in ("enabled", "adaptive")
    return Prompt(body["model"], blocks, thinks, bool(body.get("stream")))


def _type(body: Json, option: str) -> str | None:
    return (body.get(option) or {}).get("type")


def _is_among(model: str, families: dict[str, tuple[int, int]]) -> bool:
    return any(version(model, family) >= first for family, first in families.items())


def _objections(request: Received, prompt: Prompt) -> Iterator[Failure]:
    if not (request.headers["x-api-key"] or request.headers["Authorization"]):
        yield _error(401, "x-api-key header is required")
    if not request.headers["anthropic-version"]:
        yield _error(400, "anthropic-version: header is required")
    for message in (*_option_faults(request.body, prompt), *_message_faults(request.body["messages"])):
        yield _error(400, message)


def _option_faults(body: Json, prompt: Prompt) -> Iterator[str]:
    if "max_tokens" not in body:
        yield "max_tokens: Field required"
    elif _type(body, "thinking") == "enabled" and body["thinking"]["budget_tokens"] >= body["max_tokens"]:
        yield "`max_tokens` must be greater than `thinking.budget_tokens`."
    if (marks := sum(block.marked for block in prompt.blocks)) > _MOST_MARKS:
        yield f"A maximum of {_MOST_MARKS} blocks with cache_control may be provided. Found {marks}."
    if _type(body, "tool_choice") in ("any", "tool"):
        if _is_among(prompt.model, _NO_FORCED_TOOL):
            yield 'tool_choice: type "tool" and "any" are not supported for this model.'
        if _type(body, "thinking") == "enabled":
            yield "Thinking may not be enabled when tool_choice forces tool use."
    if _type(body, "thinking") in ("enabled", "disabled") and _is_among(prompt.model, _ONLY_ADAPTIVE_THINKING):
        yield f'"thinking.type.{_type(body, "thinking")}" is not supported for this model.'
    for index, tool in enumerate(body.get("tools") or ()):
        if not re.fullmatch(r"[a-zA-Z0-9_-]+", tool["name"]):
            yield f"tools.{index}.name: String should match pattern '^[a-zA-Z0-9_-]+$'"


def _message_faults(messages: list[Json]) -> Iterator[str]:
    if not messages:
        yield "messages: at least one message is required"
    # Messages of one role in a row count as one.
    turns = [
        [part for message in run for part in as_parts(message["content"])]
        for _, run in groupby(messages, lambda message: message["role"])
    ]
    waiting: set[str] = set()
    for parts in [*turns, []]:
        if any(part["type"] == "text" and not part["text"].strip() for part in parts):
            yield "messages: text content blocks must contain non-whitespace text"
        results = [part["tool_use_id"] for part in parts if part["type"] == "tool_result"]
        if unknown := set(results) - waiting:
            yield f"unexpected `tool_use_id` found in `tool_result` blocks: {sorted(unknown)}"
        if missing := waiting - {part.get("tool_use_id") for part in parts[: len(results)]}:
            yield f"`tool_use` ids were found without `tool_result` blocks immediately after: {sorted(missing)}"
        waiting = {part["id"] for part in parts if part["type"] == "tool_use"}


def _message(prompt: Prompt, answer: Answer, usage: Usage) -> Json:
    is_refused = answer.finish == "content_filter"
    content: list[Json] = []
    if answer.thought:
        content.append({"type": "thinking", "thinking": answer.thought, "signature": uuid.uuid4().hex})
    if answer.text and not is_refused:
        content.append({"type": "text", "text": answer.text})
    content += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.input} for call in answer.calls]
    return {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": prompt.model,
        "content": content,
        "stop_reason": _STOP_REASONS[answer.finish],
        "stop_details": {"type": "refusal", "category": None, "explanation": answer.text} if is_refused else None,
        "stop_sequence": None,
        "usage": {
            "input_tokens": usage.input - usage.cache_read - usage.cache_written,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_written,
            "output_tokens": usage.output,
        },
    }


def _events(request: Received, prompt: Prompt, answer: Answer, usage: Usage) -> Iterator[Json]:
    whole = _message(prompt, answer, usage)
    ending = {name: whole[name] for name in ("stop_reason", "stop_details", "stop_sequence")}
    begun: Json = whole | dict.fromkeys(ending) | {"content": [], "usage": whole["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": begun}
    yield {"type": "ping"}
    arguments = {call.id: call.arguments for call in answer.calls}
    for index, block in enumerate(whole["content"]):
        if (kind := block["type"]) == "tool_use":
            empty = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": token} for token in tokens(arguments[block["id"]])]
        else:
            texts = [name for name in block if name != "type"]
            empty = {"type": kind} | dict.fromkeys(texts, "")
            deltas = [{"type": f"{name}_delta", name: token} for name in texts for token in tokens(block[name])]
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
    yield {"type": "message_stop"}


MESSAGES = shape.Api(
    vendor="anthropic",
    base="/v1",
    path="/v1/messages",
    read=_read,
    objections=_objections,
    whole=_message,
    stream=_events,
    error=_error,
    rate_limit=_rate_limit,
    caches_only_marks=True,
)
