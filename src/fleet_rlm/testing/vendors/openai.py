"""OpenAI's Chat Completions and Responses APIs."""

import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fleet_rlm.testing.replies import Answer, tokens
from fleet_rlm.testing.vendors import shape
from fleet_rlm.testing.vendors.shape import Block, Failure, Json, Prompt, Received, Usage, as_parts, version


def _error(status: int, message: str) -> Failure:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return Failure(status, {"error": {"message": message, "type": kind, "param": None, "code": None}})


def _rate_limit(model: str, seconds: float) -> Failure:
    message = (
        f"Rate limit reached for {model} in organization org-scripted on tokens per min (TPM): "
        f"Limit 30000, Used 29000, Requested 2000. Please try again in {seconds:g}s."
    )
    error = {"message": message, "type": "tokens", "param": None, "code": "rate_limit_exceeded"}
    return Failure(429, {"error": error}, {"retry-after": f"{seconds:g}", "x-ratelimit-reset-tokens": f"{seconds:g}s"})


def _blocks(role: str, content: Any) -> Iterator[Block]:
    for part in as_parts(content):
        kind = part["type"].removesuffix("_url").removeprefix("input_")
        yield Block(role, part["text"]) if "text" in part else Block(role, f"[{kind}]", json.dumps(part))


def _is_reasoning_model(model: str) -> bool:
    return bool(re.match(r"o\d", model)) or (version(model, "gpt") >= (5, 0) and "-chat" not in model)


def _shared_objections(body: Json, prompt: Prompt) -> Iterator[Failure]:
    if prompt.thinks and _is_reasoning_model(prompt.model) and body.get("temperature") not in (None, 1):
        yield _error(400, "Unsupported parameter: 'temperature' is not supported with this model.")
    for tool in body.get("tools") or ():
        if tool["type"] == "function" and not re.fullmatch(r"[a-zA-Z0-9_-]+", tool.get("function", tool)["name"]):
            yield _error(400, "Invalid tool name: string does not match pattern '^[a-zA-Z0-9_-]+$'.")


def _read_chat(request: Received) -> Prompt:
    body = request.body
    blocks = shape.tool_blocks(body)
    for message in body["messages"]:
        blocks += _blocks(message.get("role", ""), message.get("content"))
        blocks += [Block("assistant", "[tool_call]", json.dumps(call)) for call in message.get("tool_calls") or ()]
    thinks = body.get("reasoning_effort") not in (None, "none")
    return Prompt(body.get("model", ""), blocks, thinks, bool(body.get("stream")))


def _chat_objections(request: Received, prompt: Prompt) -> Iterator[Failure]:
    body, release = request.body, version(prompt.model, "gpt")
    yield from _shared_objections(body, prompt)
    if _is_reasoning_model(prompt.model) and "max_tokens" in body:
        yield _error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    reasons_by_default = release >= (5, 6) and body.get("reasoning_effort") is None
    if body.get("tools") and release >= (5, 4) and (prompt.thinks or reasons_by_default):
        yield _error(
            400,
            f"Function tools with reasoning_effort are not supported for {prompt.model} in /v1/chat/completions. "
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        )
    if body.get("tool_choice") and not body.get("tools"):
        yield _error(400, "'tool_choice' is only allowed when 'tools' are specified.")
    waiting: set[str] = set()
    for message in [*body["messages"], {"role": None}]:
        if message.get("role") != "tool":
            if waiting:
                yield _error(400, f"These tool_call_ids did not have response messages: {', '.join(sorted(waiting))}")
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
        elif message["tool_call_id"] in waiting:
            waiting.remove(message["tool_call_id"])
        else:
            yield _error(400, "Messages with role 'tool' must be a response to a preceding message with 'tool_calls'.")


# A refusal has a field of its own, and ends like any other reply.
_FINISH_REASONS = {"stop": "stop", "tool_call": "tool_calls", "length": "length", "content_filter": "stop"}


def _text_field(answer: Answer) -> str:
    return "refusal" if answer.finish == "content_filter" else "content"


def _completion(prompt: Prompt, answer: Answer, usage: Usage) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    if answer.text or not answer.calls:
        message[_text_field(answer)] = answer.text
    if answer.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in answer.calls
        ]
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": 0,
        "model": prompt.model,
        "choices": [{"index": 0, "message": message, "finish_reason": _FINISH_REASONS[answer.finish]}],
        "usage": {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read},
        },
    }


def _chunks(request: Received, prompt: Prompt, answer: Answer, usage: Usage) -> Iterator[Json | str]:
    whole = _completion(prompt, answer, usage)
    head: Json = whole | {"object": "chat.completion.chunk", "choices": [], "usage": None}
    deltas: list[Json] = [{"role": "assistant"}, *({_text_field(answer): token} for token in tokens(answer.text))]
    for index, call in enumerate(answer.calls):
        pieces: list[Json] = [{"id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}]
        pieces += [{"function": {"arguments": token}} for token in tokens(call.arguments)]
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": _FINISH_REASONS[answer.finish]}]}
    if (request.body.get("stream_options") or {}).get("include_usage"):
        yield head | {"usage": whole["usage"]}
    yield "[DONE]"


def _input_items(body: Json) -> list[Json]:
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else list(body["input"])


def _read_responses(request: Received) -> Prompt:
    body = request.body
    blocks = [*shape.tool_blocks(body), *_blocks("system", body.get("instructions"))]
    for item in _input_items(body):
        if item.get("type") == "function_call":
            blocks.append(Block("assistant", "[tool_call]", json.dumps(item)))
        elif item.get("type") != "reasoning":
            blocks += _blocks(item.get("role", "tool"), item["output" if "call_id" in item else "content"])
    thinks = (body.get("reasoning") or {}).get("effort") not in (None, "none")
    return Prompt(body["model"], blocks, thinks, bool(body.get("stream")))


def _responses_objections(request: Received, prompt: Prompt) -> Iterator[Failure]:
    body = request.body
    if not request.headers["Authorization"]:
        yield _error(401, "Missing bearer or basic authentication in header")
    yield from _shared_objections(body, prompt)
    for name in sorted(body.keys() & {"messages", "max_tokens", "reasoning_effort", "response_format"}):
        yield _error(400, f"Unsupported parameter: '{name}'.")
    if body.get("max_output_tokens") is not None and body["max_output_tokens"] < 16:
        yield _error(400, "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.")
    calls, outputs = (
        {item["call_id"] for item in _input_items(body) if item.get("type") == kind}
        for kind in ("function_call", "function_call_output")
    )
    for call_id in sorted(calls - outputs):
        yield _error(400, f"No tool output found for function call {call_id}.")
    for call_id in sorted(outputs - calls):
        yield _error(400, f"No tool call found for function call output with call_id {call_id}.")


def _response(prompt: Prompt, answer: Answer, usage: Usage) -> Json:
    key, is_cut = uuid.uuid4().hex, answer.finish == "length"
    output: list[Json] = []
    if answer.thought:
        summary = [{"type": "summary_text", "text": answer.thought}]
        output.append({"type": "reasoning", "id": f"rs_{key}", "summary": summary})
    if answer.text:
        part: Json = {"type": "output_text", "text": answer.text, "annotations": []}
        if answer.finish == "content_filter":
            part = {"type": "refusal", "refusal": answer.text}
        output.append({"type": "message", "id": f"msg_{key}", "role": "assistant", "content": [part]})
    for call in answer.calls:
        named = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        output.append({"type": "function_call", "id": f"fc_{call.id}", **named})
    for item in output:
        item["status"] = "incomplete" if is_cut and item is output[-1] else "completed"
    return {
        "id": f"resp_{key}",
        "object": "response",
        "created_at": 0,
        "model": prompt.model,
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": usage.input,
            "input_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": len(tokens(answer.thought))},
            "total_tokens": usage.input + usage.output,
        },
    }


# For each kind of part: the item's list that holds it, its text's key, and the names of its own and its text's events.
_PARTS = {
    "summary_text": ("summary", "text", "reasoning_summary_part", "reasoning_summary_text"),
    "output_text": ("content", "text", "content_part", "output_text"),
    "refusal": ("content", "refusal", "content_part", "refusal"),
}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    at: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield from (("function_call_arguments.delta", at | {"delta": token}) for token in tokens(item["arguments"]))
        yield "function_call_arguments.done", at | {"arguments": item["arguments"]}
    else:
        [part] = item.get("content") or item["summary"]
        holder, key, part_event, text_event = _PARTS[part["type"]]
        at[f"{holder}_index"] = 0
        in_text = at | {"logprobs": []} if part["type"] == "output_text" else at
        yield "output_item.added", {"item": item | {holder: [], "status": "in_progress"}}
        yield f"{part_event}.added", at | {"part": part | {key: ""}}
        yield from ((f"{text_event}.delta", in_text | {"delta": token}) for token in tokens(part[key]))
        yield f"{text_event}.done", in_text | {key: part[key]}
        yield f"{part_event}.done", at | {"part": part}
    yield "output_item.done", {"item": item}


def _response_events(request: Received, prompt: Prompt, answer: Answer, usage: Usage) -> list[Json]:
    whole = _response(prompt, answer, usage)
    begun: Json = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[tuple[str, Json]] = [("created", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += [(name, event | {"output_index": index}) for name, event in _item_events(item)]
    events.append((whole["status"], {"response": whole}))
    return [{"type": f"response.{name}", "sequence_number": n, **event} for n, (name, event) in enumerate(events)]


CHAT = shape.Api(
    vendor="openai",
    base="/v1",
    path="/v1/chat/completions",
    read=_read_chat,
    objections=_chat_objections,
    whole=_completion,
    stream=_chunks,
    error=_error,
    rate_limit=_rate_limit,
)
RESPONSES = replace(
    CHAT,
    path="/v1/responses",
    read=_read_responses,
    objections=_responses_objections,
    whole=_response,
    stream=_response_events,
    environment={"DSPY_LM_MODEL_TYPE": "responses"},
)
