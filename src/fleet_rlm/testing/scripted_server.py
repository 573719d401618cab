"""The scripted model on loopback, behind the APIs of OpenAI, Anthropic and Google."""

import json
import re
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import unquote

from fleet_rlm.testing.replies import RateLimited, Replies, Script, steps
from fleet_rlm.testing.vendors import APIS
from fleet_rlm.testing.vendors.prompt_cache import PromptCache
from fleet_rlm.testing.vendors.shape import Failure, Json, Received


class ScriptedServer:
    """A scripted model at `url`, for as long as the `with` block lasts.

    It answers each API by its path; `api` ("chat", "responses", "anthropic" or "gemini") says which one `url` and
    `environment` lead to. `model` is a real model's name, by which DSPy turns on native tool calls and reasoning.
    An exception becomes an error response with its `status` attribute, or else 400, which clients do not retry.
    """

    def __init__(self, replies: Replies, *, api: str = "chat", model: str | None = None) -> None:
        if api not in APIS:
            raise ValueError(f"api must be one of {', '.join(APIS)}, not {api!r}")
        self._script, self._api = Script(replies), APIS[api]
        # DSPy's disk cache goes by the model's name and not its address: a fresh name keeps old replies out.
        self._model = model or f"scripted-{uuid.uuid4().hex[:12]}"
        self.requests = self._script.requests
        """The text of each prompt that reached the script."""
        self.received: list[Received] = []
        """Each HTTP request, refused or not, with its `path`, `headers` and parsed `body`."""

    @classmethod
    def cells(cls, *codes: str, api: str = "chat", model: str | None = None) -> Self:
        """A server that has a `dspy.RLM` run these cells, one a step."""
        return cls(steps(codes), api=api, model=model)

    def __enter__(self) -> Self:
        self._server = _Server(self._script, self.received)
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    @property
    def url(self) -> str:
        """The base address to give a client of `api`."""
        return f"http://127.0.0.1:{self._server.server_port}{self._api.base}"

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make this server the planner."""
        model = f"{self._api.vendor}/{self._model}"
        return {"DSPY_LM_MODEL": model, "DSPY_LM_API_BASE": self.url, **self._api.environment}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # a batch of queries connects all at once

    def __init__(self, script: Script, received: list[Received]) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.received, self.cache = script, received, PromptCache()


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client that is cancelled or killed hangs up.
            super().handle()

    def do_POST(self) -> None:
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        except ValueError:
            body = None
        self.server.received.append(request := Received(self.path, self.headers, body))
        match self._respond(request):
            case Failure(status, error, headers):
                self._send(status, json.dumps(error), headers)
            case str(events):
                self._send(HTTPStatus.OK, events, {"Content-Type": "text/event-stream"})
            case whole:
                self._send(HTTPStatus.OK, json.dumps(whole), {})

    do_GET = do_POST

    def _respond(self, request: Received) -> Failure | Json | str:
        """Text is a stream of events."""
        path = unquote(self.path.partition("?")[0])
        api = next((api for api in APIS.values() if re.fullmatch(api.path, path)), None)
        if not api or self.command != "POST":
            return APIS["chat"].error(HTTPStatus.NOT_FOUND, f"Invalid URL ({self.command} {path})")
        try:
            prompt = api.read(request)
            if objection := next(api.objections(request, prompt), None):
                return objection
        except (LookupError, TypeError, AttributeError) as error:
            return api.error(HTTPStatus.BAD_REQUEST, f"The body lacks a field, or has a wrong one: {error!r}")

        texts = [block.text for block in prompt.blocks if block.role != "tools"]
        has_tools = len(texts) < len(prompt.blocks)
        try:
            answer = self.server.script.answer("\n\n".join(texts), has_tools=has_tools, thinks=prompt.thinks)
        except RateLimited as limit:
            return api.rate_limit(prompt.model, limit.retry_after or 0)
        except Exception as error:
            status = getattr(error, "status", None) or HTTPStatus.BAD_REQUEST
            return api.error(status, f"{type(error).__name__}: {error}")

        usage = self.server.cache.usage(api, prompt, answer)
        if prompt.streams:
            return "".join(map(_event, api.stream(request, prompt, answer, usage)))
        return api.whole(prompt, answer, usage)

    def _send(self, status: int, body: str, headers: Mapping[str, str]) -> None:
        content = body.encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": str(len(content)), "Connection": "close"}
        for name, value in {**usual, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Keep requests off stderr."""


def _event(data: Json | str) -> str:
    if isinstance(data, str):
        return f"data: {data}\n\n"
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"
