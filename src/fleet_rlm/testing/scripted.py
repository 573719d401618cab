"""A model that says what a test tells it to, in this process or behind an OpenAI-compatible endpoint."""

import asyncio
import json
import re
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import dspy
from dspy import lm15
from dspy.adapters.chat_adapter import FieldInfoWithName

Reply = str | Mapping[str, Any] | BaseException
"""Text to send as it is, output fields to render for DSPy's default adapter, or an exception to raise."""
Replies = Iterable[Reply] | Callable[[str], Reply]
"""Replies in order, or a function from the prompt's text to its reply."""

_MODEL = "scripted"


class _Script:
    def __init__(self, replies: Replies) -> None:
        if isinstance(replies, str | Mapping):
            raise TypeError("replies must be a list or a function; put a single reply in a list")
        self._replies = replies if callable(replies) else list(replies)
        self._lock = threading.Lock()
        self.requests: list[str] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # DSPy deep-copies programs along with their models

    def answer(self, prompt: str) -> str:
        with self._lock:
            position = len(self.requests)
            self.requests.append(prompt)
        if callable(self._replies):
            reply = self._replies(prompt)  # outside the lock, so that calls can overlap
        elif position < len(self._replies):
            reply = self._replies[position]
        else:
            raise LookupError(
                f"The scripted model ran out of replies: it has {len(self._replies)}, and this is request "
                f"{position + 1}. (DSPy asks again when it cannot parse a reply.) The prompt ends: {prompt[-500:]!r}"
            )
        if isinstance(reply, BaseException):
            raise reply
        return reply if isinstance(reply, str) else _render(reply)


def _render(fields: Mapping[str, Any]) -> str:
    # The adapter nests a list, dict or model only when the field's annotation says that it is one.
    output_field: Callable[[], Any] = dspy.OutputField
    signature = dspy.make_signature({name: (type(value), output_field()) for name, value in fields.items()})
    typed = {FieldInfoWithName(name, signature.output_fields[name]): value for name, value in fields.items()}
    return dspy.XMLAdapter().format_field_with_value(typed)


def _steps(codes: Iterable[str]) -> list[Reply]:
    return [{"plan": f"Step {number}.", "code": code} for number, code in enumerate(codes, 1)]


def use_tool(name: str, /, **args: Any) -> Reply:
    """The reply with which the chat agent, or any `dspy.ReAct`, calls a tool."""
    return {"next_thought": f"I will use {name}.", "tool_calls": {"tool_calls": [{"name": name, "args": args}]}}


def say(text: str) -> Reply:
    """The reply with which the chat agent ends its turn."""
    return use_tool("submit", assistant_response=text)


def _tokens(text: str) -> list[str]:
    """A word with the space before it stands in for a token."""
    return re.findall(r"\s*\S+|\s+", text)


def _part_text(part: Any) -> str:
    if part.type == "tool_result":
        return "".join(map(_part_text, part.content))
    return part.text if isinstance(part, lm15.TextPart) else f"[{part.type}]"


class _Engine:
    def __init__(self, script: _Script) -> None:
        self._script = script

    def complete(self, request: lm15.Request) -> lm15.Response:
        system = [lm15.TextPart(request.system)] if isinstance(request.system, str) else request.system or ()
        parts = [*system, *(part for message in request.messages for part in message.parts)]
        prompt = "\n\n".join(map(_part_text, parts))
        text = self._script.answer(prompt)
        read, written = len(_tokens(prompt)), len(_tokens(text))
        return lm15.Response(
            id=None,
            model=_MODEL,
            message=lm15.Message.assistant([lm15.TextPart(text)]),
            finish_reason="stop",
            usage=lm15.Usage(input_tokens=read, output_tokens=written, total_tokens=read + written),
        )

    def stream(self, request: lm15.Request) -> Iterator[Any]:
        return _events(self.complete(request))


class _AsyncEngine:
    def __init__(self, engine: _Engine) -> None:
        self._engine = engine

    async def complete(self, request: lm15.Request) -> lm15.Response:
        return await asyncio.to_thread(self._engine.complete, request)  # a reply function may block

    async def stream(self, request: lm15.Request) -> AsyncIterator[Any]:
        for event in _events(await self.complete(request)):
            yield event


def _events(response: lm15.Response) -> Iterator[Any]:
    yield lm15.StreamStartEvent(model=response.model)
    for token in _tokens(response.text or ""):
        yield lm15.StreamDeltaEvent(lm15.TextDelta(token))
    yield lm15.StreamEndEvent(finish_reason="stop", usage=response.usage)


class ScriptedLM(dspy.BaseLM):
    """A DSPy model with scripted replies. It neither caches nor retries, and its copies share the script."""

    def __init__(self, replies: Replies) -> None:
        self._script = _Script(replies)
        engine = _Engine(self._script)
        super().__init__(_MODEL, cache=False, num_retries=0, engine=engine, async_engine=_AsyncEngine(engine))

    @property
    def requests(self) -> list[str]:
        """The text of each prompt so far. An image in it reads `[image]`."""
        return self._script.requests

    @classmethod
    def cells(cls, *codes: str) -> Self:
        """A model that has a `dspy.RLM` run these cells, one a step."""
        return cls(_steps(codes))


class ScriptedServer:
    """The same model at `{url}/chat/completions` on loopback, for as long as the `with` block lasts.

    An exception becomes an error response with its `status` attribute, or else 400, which clients do not retry.
    """

    def __init__(self, replies: Replies) -> None:
        self._script = _Script(replies)
        self.requests = self._script.requests
        """The text of each prompt so far."""

    @classmethod
    def cells(cls, *codes: str) -> Self:
        """A server that has a `dspy.RLM` run these cells, one a step."""
        return cls(_steps(codes))

    def __enter__(self) -> Self:
        self._server = _Server(self._script)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}/v1"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make this server the planner."""
        # DSPy's disk cache goes by the model's name and not its address: a fresh name keeps old replies out.
        return {"DSPY_LM_MODEL": f"openai/{self._server.model}", "DSPY_LM_API_BASE": self.url}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # a batch of queries connects all at once

    def __init__(self, script: _Script) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.model = f"{_MODEL}-{uuid.uuid4().hex[:12]}"


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/chat/completions":
            self._fail(HTTPStatus.NOT_FOUND, f"Only /v1/chat/completions is served, not {self.path}")
            return
        try:
            request = json.loads(body)
            prompt = "\n\n".join(text for message in request["messages"] for text in _texts(message.get("content")))
            text = self.server.script.answer(prompt)
        except Exception as error:
            self._fail(getattr(error, "status", None) or HTTPStatus.BAD_REQUEST, f"{type(error).__name__}: {error}")
        else:
            self._complete(prompt, text, streaming=bool(request.get("stream")))

    def _complete(self, prompt: str, text: str, *, streaming: bool) -> None:
        read, written = len(_tokens(prompt)), len(_tokens(text))
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

        def completion(kind: str, choice: dict[str, Any], **extra: Any) -> str:
            head = {"id": _MODEL, "object": kind, "created": 0, "model": self.server.model}
            return json.dumps({**head, "choices": [{"index": 0, "finish_reason": None, **choice}], **extra})

        if not streaming:
            choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            self._send(HTTPStatus.OK, "application/json", completion("chat.completion", choice, usage=usage))
            return
        deltas = [{"role": "assistant"}, *({"content": token} for token in _tokens(text))]
        events = [completion("chat.completion.chunk", {"delta": delta}) for delta in deltas]
        events += [completion("chat.completion.chunk", {"delta": {}, "finish_reason": "stop"}, usage=usage), "[DONE]"]
        self._send(HTTPStatus.OK, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))

    def _fail(self, status: int, message: str) -> None:
        self._send(status, "application/json", json.dumps({"error": {"message": message, "type": "scripted_error"}}))

    def _send(self, status: int, content_type: str, body: str) -> None:
        content = body.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep requests off stderr."""


def _texts(content: str | list[dict[str, Any]] | None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part.get("text", f"[{part['type'].removesuffix('_url')}]") for part in content or ()]
