"""Google's Gemini API."""

import base64
import json
from collections.abc import Iterator
from urllib.parse import unquote

from fleet_rlm.testing.replies import Answer, tokens
from fleet_rlm.testing.vendors import shape
from fleet_rlm.testing.vendors.shape import Block, Failure, Json, Prompt, Received, Usage, version

_ERRORS = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}
_FINISH_REASONS = {"stop": "STOP", "tool_call": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}


def _error(status: int, message: str, **more: object) -> Failure:
    kind = _ERRORS.get(status, "INVALID_ARGUMENT" if status < 500 else "INTERNAL")
    return Failure(status, {"error": {"code": status, "message": message, "status": kind, **more}})


def _rate_limit(model: str, seconds: float) -> Failure:
    metric = "generativelanguage.googleapis.com/generate_content_paid_tier_input_token_count"
    message = (
        "You exceeded your current quota, please check your plan and billing details.\n"
        f"* Quota exceeded for metric: {metric}, limit: 1000000, model: {model}\nPlease retry in {seconds:g}s."
    )
    violation = {"quotaMetric": metric, "quotaId": "GenerateContentPaidTierInputTokensPerModelPerMinute"}
    details = [
        {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]},
        {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds:g}s"},
    ]
    return _error(429, message, details=details)


def _text(part: Json) -> str:
    if "functionResponse" in part:
        values = part["functionResponse"]["response"].values()
        return "".join(value if isinstance(value, str) else json.dumps(value) for value in values)
    if media := part.get("inlineData") or part.get("fileData"):
        return f"[{media.get('mimeType', 'file').partition('/')[0]}]"
    return "[tool_call]" if "functionCall" in part else "[thinking]" if part.get("thought") else str(part["text"])


def _read(request: Received) -> Prompt:
    body = request.body
    model, _, method = unquote(request.path).partition("/models/")[2].partition(":")
    blocks = shape.tool_blocks(body) + [
        Block(content.get("role", ""), _text(part), json.dumps(part))
        for content in [body.get("systemInstruction") or {"parts": []}, *body["contents"]]
        for part in content["parts"]
    ]
    thinking = (body.get("generationConfig") or {}).get("thinkingConfig")
    return Prompt(model, blocks, bool(thinking and thinking.get("thinkingBudget") != 0), method.startswith("stream"))


def _objections(request: Received, prompt: Prompt) -> Iterator[Failure]:
    if not (request.headers["x-goog-api-key"] or request.headers["Authorization"] or "key=" in request.path):
        yield _error(403, "Method doesn't allow unregistered callers. Please use API Key.")
    if prompt.streams and "alt=sse" not in request.path:
        yield _error(501, "The scripted server streams only with alt=sse.")
    contents = request.body["contents"]
    if not contents or not all(content["parts"] for content in contents):
        yield _error(400, "GenerateContentRequest.contents: contents and their parts must not be empty.")
    calls: list[Json] = []
    is_unsigned = False
    for content in contents:
        if content.get("role", "user") not in ("user", "model"):
            yield _error(400, "Please use a valid role: user, model.")
        if sum("functionResponse" in part for part in content["parts"]) != len(calls):
            yield _error(400, "The number of function response parts must equal the number of function call parts.")
        if content.get("role") != "model" and not calls:
            is_unsigned = False  # Only the turn since the user last spoke is checked.
        calls = [part for part in content["parts"] if "functionCall" in part]
        is_unsigned |= bool(calls) and not calls[0].get("thoughtSignature")
    if is_unsigned and version(prompt.model, "gemini") >= (3, 0):
        yield _error(400, "Function call is missing a thought_signature in functionCall parts.")


def _parts(answer: Answer, texts: list[str]) -> list[Json]:
    if answer.finish == "content_filter":
        return []
    # Gemini sends a call whole or not at all.
    calls = answer.calls[:-1] if answer.finish == "length" else answer.calls
    parts: list[Json] = [{"functionCall": {"id": call.id, "name": call.name, "args": call.input}} for call in calls]
    if parts:
        parts[0]["thoughtSignature"] = base64.b64encode(calls[0].id.encode()).decode()
    thoughts = [{"text": answer.thought, "thought": True}] if answer.thought else []
    return [*thoughts, *({"text": text} for text in texts if text), *parts]


def _chunk(prompt: Prompt, parts: list[Json], **ending: str) -> Json:
    content = {"role": "model", "parts": parts} if parts else {"role": "model"}
    return {"candidates": [{"index": 0, "content": content, **ending}], "modelVersion": prompt.model}


def _last_chunk(prompt: Prompt, answer: Answer, usage: Usage, parts: list[Json]) -> Json:
    why = {"finishMessage": answer.text} if answer.finish == "content_filter" else {}
    thought = len(tokens(answer.thought))
    counts = {
        "promptTokenCount": usage.input,
        "cachedContentTokenCount": usage.cache_read,
        "candidatesTokenCount": usage.output - thought,
        "thoughtsTokenCount": thought,
        "totalTokenCount": usage.input + usage.output,
    }
    metadata = {name: count for name, count in counts.items() if count}  # Protocol buffers leave out a zero.
    return _chunk(prompt, parts, finishReason=_FINISH_REASONS[answer.finish], **why) | {"usageMetadata": metadata}


def _whole(prompt: Prompt, answer: Answer, usage: Usage) -> Json:
    return _last_chunk(prompt, answer, usage, _parts(answer, [answer.text]))


def _chunks(request: Received, prompt: Prompt, answer: Answer, usage: Usage) -> list[Json]:
    parts = _parts(answer, tokens(answer.text))
    return [*(_chunk(prompt, [part]) for part in parts[:-1]), _last_chunk(prompt, answer, usage, parts[-1:])]


GENERATE = shape.Api(
    vendor="gemini",
    base="/v1beta",
    path="/v1(beta)?/models/[^/:]+:(generateContent|streamGenerateContent)",
    read=_read,
    objections=_objections,
    whole=_whole,
    stream=_chunks,
    error=_error,
    rate_limit=_rate_limit,
)
