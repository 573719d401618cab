"""A run's events and model calls as a tree of spans. The events are nested, redacted and bounded already."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.redaction import Redactor

if TYPE_CHECKING:  # It imports DSPy, which the process that writes traces does without.
    from fleet_rlm.observability.model_calls import ModelCall

TOKEN_COUNTS = ("input_tokens", "output_tokens", "total_tokens")


@dataclass
class Span:
    """A stretch of a run, with those that happened inside it."""

    name: str
    type: str
    start: float
    inputs: Mapping[str, Any]
    end: float = 0
    outputs: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    attributes: dict[str, Any] = field(default_factory=dict)
    notes: list[StreamEvent] = field(default_factory=list)
    children: list["Span"] = field(default_factory=list)
    cell: "Span | None" = None
    """Of an RLM's step: the child in which all happens once the step has a plan."""

    def adopt(self, child: "Span") -> "Span":
        """Put `child` under this span, or under its cell if that had begun."""
        (self.cell if self.cell and child.start >= self.cell.start else self).children.append(child)
        return child


def grow(root: Span, events: Sequence[StreamEvent], calls: Sequence["ModelCall"], redactor: Redactor) -> None:
    """Fill in `root` from all the events of a run that has ended."""
    *steps, last = events
    root.end = last.timestamp.timestamp()
    root.outputs = {"text": last.text} | {name: value for name, value in last.payload.items() if name != "trajectory"}
    root.error = None if last.kind == "final" else last.text
    nodes: dict[str | None, Span] = {}
    for event in steps:
        parent = nodes.get(event.parent_id, root)
        if event.kind in ("rlm_executing", "reasoning_step", "tool_call"):
            nodes[event.id] = parent.adopt(_opened(event))
        elif event.payload.get("code") == "ended":
            _close(parent, event)
        elif event.kind == "cell_output":
            outputs = (parent.cell or parent).outputs
            outputs["printed"] = outputs.get("printed", "") + event.text
        elif event.kind != "assistant_token":
            parent.notes.append(event)
    for call in calls:
        node = call.node
        while node and not node.opened_by:
            node = node.parent
        nodes.get(node.opened_by if node else None, root).adopt(_model(call, redactor))
    _fit(root, root.end)


def _fit(span: Span, latest: float) -> None:
    """A cancel leaves a model call running, and a step is announced only after the call that plans it."""
    span.end = min(span.end or latest, latest)
    for child in span.children:
        _fit(child, span.end)
    span.start = min(span.start, span.end, *(child.start for child in span.children))


def _opened(event: StreamEvent) -> Span:
    start, payload = event.timestamp.timestamp(), event.payload
    if event.kind == "rlm_executing":
        return Span("child RLM" if payload["depth"] else "RLM", "AGENT", start, {"task": event.text})
    if event.kind == "tool_call":
        return Span(event.text, "TOOL", start, payload.get("args", {}))
    step = Span(f"step {payload.get('step', '')}", "CHAIN", start, {}, outputs={"plan": event.text})
    if "source" in payload:
        step.cell = step.adopt(Span("cell", "TOOL", start, {"code": payload["source"]}))
    return step


def _close(node: Span, event: StreamEvent) -> None:
    for span in filter(None, (node, node.cell)):
        span.end, span.error = event.timestamp.timestamp(), event.payload.get("error")
    node.outputs |= {name: value for name in ("result", "stopped_by") if (value := event.payload.get(name)) is not None}


def _model(call: "ModelCall", redactor: Redactor) -> Span:
    span = Span(call.lm.model, "CHAT_MODEL", call.started, {"messages": call.messages(redactor)}, call.ended or 0)
    span.outputs = {"choices": [{"message": message} for message in call.choices(redactor)]}
    span.error = call.failure(redactor) if call.ended else "The run ended before the reply came."
    span.attributes["mlflow.llm.model"] = call.lm.model
    if usage := call.usage:
        span.attributes["mlflow.chat.tokenUsage"] = {name: getattr(usage, name) for name in TOKEN_COUNTS}
        if usage.cost is not None:
            span.attributes["mlflow.llm.cost"] = {"total_cost": usage.cost}
    return span
