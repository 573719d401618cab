"""A model that says what a test tells it to, in this process."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

import dspy
from dspy import lm15

from fleet_rlm.testing.replies import Answer, Replies, Reply, Script, cut_off, rate_limit, refuse, say, steps, use_tool
from fleet_rlm.testing.replies import tokens as _tokens
from fleet_rlm.testing.scripted_server import ScriptedServer

__all__ = ["Replies", "Reply", "ScriptedLM", "ScriptedServer", "cut_off", "rate_limit", "refuse", "say", "use_tool"]

_MODEL = "scripted"


def _part_text(part: Any) -> str:
    if part.type == "tool_result":
        return "".join(map(_part_text, part.content))
    if part.type == "tool_call" and part.name == "submit":  # This is how a prompt holds the chat's earlier replies.
        return " ".join(["[tool_call]", *map(str, part.input.values())])
    return part.text if isinstance(part, lm15.TextPart) else f"[{part.type}]"


def _parts(answer: Answer) -> list[Any]:
    if answer.finish == "content_filter":
        return [lm15.RefusalPart(answer.text)]
    thoughts = [lm15.ThinkingPart(answer.thought)] if answer.thought else []
    calls = [lm15.ToolCallPart(call.id, call.name, call.input) for call in answer.calls]
    return [*thoughts, lm15.TextPart(answer.text), *calls]


class _Engine:
    def __init__(self, script: Script) -> None:
        self._script = script

    def complete(self, request: lm15.Request) -> lm15.Response:
        system = [lm15.TextPart(request.system)] if isinstance(request.system, str) else request.system or ()
        parts = [*system, *(part for message in request.messages for part in message.parts)]
        prompt = "\n\n".join(map(_part_text, parts))
        thinks = request.config.reasoning is not None and request.config.reasoning.effort != "off"
        answer = self._script.answer(prompt, has_tools=bool(request.tools), thinks=thinks)
        read, written = len(_tokens(prompt)), answer.size
        return lm15.Response(
            id=None,
            model=_MODEL,
            message=lm15.Message.assistant(_parts(answer)),
            finish_reason=answer.finish,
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
    for index, part in enumerate(response.message.parts):
        if isinstance(part, lm15.ToolCallPart):
            yield lm15.StreamDeltaEvent(lm15.ToolCallDelta(json.dumps(part.input), index, part.id, part.name))
        elif isinstance(part, lm15.ThinkingPart):
            yield lm15.StreamDeltaEvent(lm15.ThinkingDelta(part.text, index))
        elif isinstance(part, lm15.TextPart | lm15.RefusalPart):  # DSPy has no delta for a refusal.
            yield from (lm15.StreamDeltaEvent(lm15.TextDelta(token, index)) for token in _tokens(part.text))
    yield lm15.StreamEndEvent(finish_reason=response.finish_reason, usage=response.usage)


class ScriptedLM(dspy.BaseLM):
    """A DSPy model with scripted replies. It neither caches nor retries, and its copies share the script.

    A list answers `ask`'s call to correct a citation only if its next reply is `{"corrected_answer": ...}`.
    """

    def __init__(self, replies: Replies) -> None:
        self._script = Script(replies)
        engine = _Engine(self._script)
        super().__init__(_MODEL, cache=False, num_retries=0, engine=engine, async_engine=_AsyncEngine(engine))

    @property
    def requests(self) -> list[str]:
        """The text of each prompt so far. An image in it reads `[image]`."""
        return self._script.requests

    @classmethod
    def cells(cls, *codes: str) -> Self:
        """A model that has a `dspy.RLM` run these cells, one a step."""
        return cls(steps(codes))
