"""A model that calls tools natively ends its turn with plain text, which DSPy would find unreadable."""

import dataclasses

from dspy import lm15

from fleet_rlm.runs.dspy_private import response_text

_FIELDS = ("<", "{", "[[")
"""How a reply starts that is in an adapter's format."""


def as_meant(request: lm15.Request, response: lm15.Response) -> lm15.Response:
    """The response, with a reply in plain text turned into a call of `submit`."""
    text = (response_text(response) or "").strip()
    if not request.tools or response.tool_calls or not text or text.startswith(_FIELDS):
        return response
    submit = lm15.ToolCallPart(f"reply_{len(request.messages)}", "submit", {"assistant_response": text})
    thoughts = response.message.parts_of(lm15.ThinkingPart)
    return dataclasses.replace(response, message=lm15.Message.assistant([*thoughts, submit]))
