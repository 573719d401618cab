"""A DSPy callback that sees each model call once, with its tokens and cost."""

import time
from dataclasses import dataclass
from typing import Any

from dspy import lm15
from dspy.utils.callback import ACTIVE_CALL_ID, BaseCallback

from fleet_rlm.runs.budget import Usage
from fleet_rlm.runs.nodes import Node, current_node
from fleet_rlm.runs.redaction import Redactor

TEXT_CHARACTERS = 10_000
_MESSAGES = 12


@dataclass
class ModelCall:
    """It holds the prompt and reply as they are, with no copy. `messages` and `choices` are fit to be sent."""

    id: str
    lm: Any
    prompt: Any
    node: Node | None
    started: float
    ended: float | None = None
    reply: Any = None
    error: BaseException | None = None
    usage: Usage | None = None
    """`None` if the model reported none, as when the reply came from DSPy's cache."""

    def messages(self, redactor: Redactor) -> list[dict[str, str]]:
        """Of a long conversation, the instructions and the end."""
        if not isinstance(request := self.prompt, lm15.Request):
            return [_message("user", request, redactor)]
        system = [_message("system", request.system, redactor)] if request.system else []
        return system + [_message(message.role, message.parts, redactor) for message in request.messages[-_MESSAGES:]]

    def choices(self, redactor: Redactor) -> list[dict[str, str]]:
        """The replies, as messages."""
        replies = [self.reply.message.parts] if isinstance(self.reply, lm15.Response) else self.reply or []
        return [_message("assistant", reply, redactor) for reply in replies[:_MESSAGES]]

    def failure(self, redactor: Redactor) -> str | None:
        """The error as text, if there was one."""
        return redactor.text(f"{type(self.error).__name__}: {self.error}", TEXT_CHARACTERS) if self.error else None


class ModelCallback(BaseCallback):
    """Pairs the start and end of each model call. A subclass gets the pair in `on_call`."""

    def __init__(self) -> None:
        self.in_flight: dict[str | None, ModelCall] = {}

    def on_call(self, call: ModelCall) -> None:
        """A call has ended."""
        raise NotImplementedError

    def on_lm_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Note the call as in flight."""
        self.in_flight.pop(ACTIVE_CALL_ID.get(), None)  # A model that calls another only wraps it.
        prompt = inputs.get("prompt") or inputs.get("options", {}).get("request")
        self.in_flight[call_id] = ModelCall(call_id, instance, prompt, current_node.get(), time.time())

    def on_lm_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Complete the call's record, and pass it to `on_call`."""
        if call := self.in_flight.pop(call_id, None):
            call.ended, call.reply, call.error = time.time(), outputs, exception
            call.usage = None if exception else _usage(call.lm, outputs)
            self.on_call(call)


def _usage(lm: Any, reply: Any) -> Usage | None:
    """DSPy hands a callback no counts. Other threads add to the history too, so the last record may not be ours."""
    for record in lm.history[::-1]:
        if (record.get("outputs") is reply or record.get("response") is reply) and (counts := record["usage"]):
            return Usage(1, counts.get("prompt_tokens") or 0, counts.get("completion_tokens") or 0, record["cost"])
    return None


def _message(role: str, content: Any, redactor: Redactor) -> dict[str, str]:
    text = ""
    for part in content if isinstance(content, list | tuple) else [content]:
        if (room := TEXT_CHARACTERS - len(text)) > 0:
            text += _part(part, room, redactor)
    return {"role": role, "content": text}


def _part(part: Any, room: int, redactor: Redactor) -> str:
    match part:
        case str(text) | {"text": str(text)} | lm15.TextPart(text=text):
            return redactor.text(text, room)
        case lm15.ToolCallPart():
            return redactor.text(f"{part.name}({redactor.data(part.input, room)})", room)
        case lm15.ToolResultPart():
            return _message("tool", part.content, redactor)["content"]
    return f"[{getattr(part, 'type', type(part).__name__)}]"
