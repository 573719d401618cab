"""Two replies of hosted models that DSPy would misread."""

import dataclasses

from dspy import lm15
from dspy.clients.call_result import response_text

_FIELDS = ("<", "{", "[[")
"""How a reply starts that is in an adapter's format."""


def as_meant(request: lm15.Request, response: lm15.Response) -> lm15.Response:
    text = (response_text(response) or "").strip()
    part: lm15.TextPart | lm15.ToolCallPart
    if response.finish_reason == "length":  # DSPy would close the arguments' JSON, and half a file would be written.
        part = lm15.TextPart("[Cut off at the limit on its length.]")
    elif request.tools and text and not response.tool_calls and not text.startswith(_FIELDS):
        # A model that calls tools natively ends its turn with plain text.
        part = lm15.ToolCallPart(f"reply_{len(request.messages)}", "submit", {"assistant_response": text})
    else:
        return response
    thoughts = response.message.parts_of(lm15.ThinkingPart)
    return dataclasses.replace(response, message=lm15.Message.assistant([*thoughts, part]))
