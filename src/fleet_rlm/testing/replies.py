"""What a scripted model can be told to say, and how that becomes an answer to one prompt."""

import json
import math
import re
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import dspy
import pydantic_core


@dataclass(frozen=True)
class Call:
    """A native tool call."""

    id: str
    name: str
    arguments: str
    """JSON, which lacks its end if the call was cut off."""

    @property
    def input(self) -> Any:
        """The arguments, as far as they can be read."""
        return pydantic_core.from_json(self.arguments, allow_partial="trailing-strings")


@dataclass(frozen=True)
class Answer:
    """A reply, before it takes a vendor's shape."""

    text: str = ""
    """For a refusal, its reason."""
    thought: str = ""
    calls: tuple[Call, ...] = ()
    finish: Literal["stop", "tool_call", "length", "content_filter"] = "stop"

    @property
    def size(self) -> int:
        """In tokens."""
        return sum(len(tokens(text)) for text in (self.text, self.thought, *(call.arguments for call in self.calls)))


@dataclass(frozen=True)
class _CutOff:
    reply: "Reply"


class RateLimited(dspy.lm15.RateLimitError):
    """A limit on tokens a minute, which the server words as each vendor does."""


Reply = str | Mapping[str, Any] | BaseException | _CutOff | Answer
"""Text to send as it is, output fields to write as the prompt asks, or an exception to raise."""
Replies = Iterable[Reply] | Callable[[str], Reply]
"""Replies in order, or a function from the prompt's text to its reply."""


def use_tool(name: str, /, **args: Any) -> Reply:
    """The reply with which the chat agent, or any `dspy.ReAct`, calls a tool."""
    return {"next_thought": f"I will use {name}.", "tool_calls": {"tool_calls": [{"name": name, "args": args}]}}


def say(text: str) -> Reply:
    """The reply with which the chat agent ends its turn."""
    return use_tool("submit", assistant_response=text)


def cut_off(reply: Reply) -> Reply:
    """`reply`, stopped by the limit on its length. Its last native tool call loses the end of its arguments."""
    if not isinstance(reply, str | Mapping):
        raise TypeError(f"Only text or output fields can be cut off, not {reply!r}")
    return _CutOff(reply)


def refuse(reason: str) -> Reply:
    """The vendor's refusal, or its content filter."""
    if not reason:
        raise ValueError("A refusal needs a reason")
    return Answer(reason, finish="content_filter")


def rate_limit(seconds: float) -> Reply:
    """The vendor's 429 for too many tokens a minute, which says to wait this long."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number from 0, not {seconds!r}")
    return RateLimited("Rate limit reached on input tokens per minute.", status=429, retry_after=seconds)


def steps(codes: Iterable[str]) -> list[Reply]:
    """A step of an RLM for each piece of code."""
    return [{"plan": f"Step {number}.", "code": code} for number, code in enumerate(codes, 1)]


def tokens(text: str) -> list[str]:
    """A word with the space before it stands in for a token."""
    return re.findall(r"\s*\S+|\s+", text)


class Script:
    """The replies of one model, and the prompts that it has seen."""

    def __init__(self, replies: Replies) -> None:
        if isinstance(replies, str | Mapping | BaseException | _CutOff | Answer):
            raise TypeError("replies must be a list or a function; put a single reply in a list")
        self._replies = replies if callable(replies) else list(replies)
        self._lock = threading.Lock()
        self.requests: list[str] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # DSPy deep-copies programs along with their models

    def answer(self, prompt: str, *, has_tools: bool, thinks: bool) -> Answer:
        """The next reply. The flags say whether the request turns on native tool calls and native reasoning."""
        with self._lock:
            position = len(self.requests)
            if not callable(self._replies) and _is_unplanned_correction(prompt, self._replies[position : position + 1]):
                raise LookupError(f"The scripted model's next reply has no {_CORRECTION}.")
            self.requests.append(prompt)
        if callable(self._replies):
            reply = self._replies(prompt)  # outside the lock, so that calls can overlap
        elif position < len(self._replies):
            reply = self._replies[position]
        else:
            raise LookupError(
                f"The scripted model ran out of replies: it has {len(self._replies)}, and this is request "
                f"{position + 1}. (Each llm_query takes a reply too. A run asks again after a failed cell, or a reply "
                f"that it cannot parse.) The prompt ends: {prompt[-500:]!r}"
            )
        return _answer(reply, prompt, has_tools, thinks)


_THOUGHTS = ("plan", "reasoning", "next_thought")
_XML = "Output format (replace placeholders):"
_JSON = "Respond with a JSON object in the following order of fields:"
_MARKERS = "Respond with the corresponding output fields, starting with the field"
_CORRECTION = "corrected_answer"


def _is_unplanned_correction(prompt: str, upcoming: list[Reply]) -> bool:
    """A run asks for one of its own accord, and that must not use up a reply which is meant for the next run."""
    demand = max(_XML, _JSON, _MARKERS, key=prompt.rfind)
    is_asked = demand in prompt and _CORRECTION in prompt.rpartition(demand)[2]
    return is_asked and not any(_CORRECTION in str(reply) for reply in upcoming)


def _answer(reply: Reply, prompt: str, has_tools: bool, thinks: bool) -> Answer:
    if isinstance(reply, BaseException):
        raise reply
    if isinstance(reply, str):
        return Answer(reply)
    if isinstance(reply, Answer):
        return reply
    if isinstance(reply, _CutOff):
        whole = _answer(reply.reply, prompt, has_tools, thinks)
        return replace(whole, calls=(*whole.calls[:-1], *map(_cut, whole.calls[-1:])), finish="length")

    # An adapter's demand ends the prompt; any earlier one is quoted data. With none, `max` gives XML.
    demand = max(_XML, _JSON, _MARKERS, key=prompt.rfind)
    asked = re.findall(r"\w+", prompt.rpartition(demand)[2]) if demand in prompt else []
    fields = dict(reply)
    thought = "".join(str(fields.pop(name, "")) for name in _THOUGHTS if thinks and name not in asked)
    calls = _calls(fields.pop("tool_calls")) if has_tools and "tool_calls" in fields else ()
    return Answer(_render(fields, demand) if fields else "", thought, calls, "tool_call" if calls else "stop")


def _calls(field: Any) -> tuple[Call, ...]:
    return tuple(
        Call(f"call_{uuid.uuid4().hex[:12]}", call.name, json.dumps(pydantic_core.to_jsonable_python(call.args)))
        for call in dspy.ToolCalls.model_validate(field).tool_calls
    )


def _cut(call: Call) -> Call:
    """Stop in the middle of the last argument."""
    last = json.dumps(list(call.input.values())[-1]) if call.input else ""
    return replace(call, arguments=call.arguments[: -1 - math.ceil(len(last) / 2)])


def _render(fields: Mapping[str, Any], demand: str) -> str:
    # The adapter nests a list, dict or model only when the field's annotation says that it is one.
    output_field: Callable[[], Any] = dspy.OutputField
    signature = dspy.make_signature({name: (type(value), output_field()) for name, value in fields.items()})
    adapter = {_XML: dspy.XMLAdapter, _JSON: dspy.JSONAdapter, _MARKERS: dspy.ChatAdapter}[demand]
    return str(adapter().format_assistant_message_content(signature, dict(fields)))
