"""A model that calls tools natively ends its turn with plain text, which DSPy would find unreadable."""

from dspy import lm15
from dspy.clients.call_result import response_text

from fleet_rlm.rlm.vendors import CUT_OFF, with_only

_FIELDS = ("<", "{", "[[")
"""How a reply starts that is in an adapter's format."""


def as_meant(request: lm15.Request, response: lm15.Response) -> lm15.Response:
    text = (response_text(response) or "").strip()
    if not request.tools or response.tool_calls or text in ("", CUT_OFF) or text.startswith(_FIELDS):
        return response
    submit = lm15.ToolCallPart(f"reply_{len(request.messages)}", "submit", {"assistant_response": text})
    return with_only(response, submit)
