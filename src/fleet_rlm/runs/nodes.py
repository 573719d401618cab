"""The tree of a run. Each RLM, step and tool call is a node, and what happens in its context becomes its child."""

import threading
from contextvars import ContextVar
from time import monotonic
from typing import Any, Literal, Self

from fleet_rlm.runs.budget import Usage
from fleet_rlm.runs.redaction import LONGEST_SECRET
from fleet_rlm.runs.stream import EVENT_CHARACTERS, EventStream
from fleet_rlm.sandbox.results import CellEvent

NodeKind = Literal["rlm_executing", "reasoning_step", "tool_call"]
TextKind = Literal["cell_output", "assistant_token"]

current_node: ContextVar["Node | None"] = ContextVar("current_node", default=None)


class Node:
    """A context manager. It is timed from its start, and shown from `open`, which a step calls once it has a plan."""

    def __init__(self, events: EventStream, kind: NodeKind | None, *, depth: int | None = None) -> None:
        self._outer = outer = current_node.get()
        self.events, self.kind = events, kind
        self.parent = outer if outer and outer.events is events else None
        self._tree_lock: threading.RLock = self.parent._tree_lock if self.parent else threading.RLock()
        self.depth: int = depth if depth is not None else self.parent.depth if self.parent else 0
        self.usage = Usage()
        self.outcome: dict[str, Any] = {}
        """Goes into the event that ends it."""
        self.output = ""
        """What its cells have printed, as far as that is shown."""
        self.opened_by: str | None = None
        """The id of its opening event, also after its end."""
        self._id: str | None = None
        self._name = ""
        self._started = monotonic()
        self._held: dict[TextKind, str] = {"cell_output": "", "assistant_token": ""}
        self._cut = 0
        self._children: list[Node] = []
        self._ended = False
        if self.parent:
            with self._tree_lock:
                self.parent._children.append(self)
                self._ended = self.parent._ended

    @property
    def id(self) -> str | None:
        """Its opening event's while it is open, else its parent's."""
        return self._id or (self.parent.id if self.parent else None)

    def open(self, text: str, /, **payload: Any) -> Self:
        """Add its opening event, unless the node above it has ended."""
        assert self.kind
        with self._tree_lock:
            self._flush()
            if not self._ended:
                self._id, self._name = self.events.add(self.kind, text, payload, self.id), text
                self.opened_by = self._id
        return self

    def write(self, kind: TextKind, text: str) -> None:
        """Pass on streamed text, apart from an end that may be the start of a secret."""
        with self._tree_lock:
            if kind == "cell_output":
                room = 0 if self._cut else EVENT_CHARACTERS - len(self.output)
                self._cut += max(0, len(text) - room)
                self.output += text[:room]
                text = text[:room]
            text = self._held[kind] + text
            end = self.events.redactor.safe_end(text, by_line=kind == "cell_output")
            self._held[kind] = text[end:]
            self._show(kind, text[:end])

    def charge(self, used: Usage) -> None:
        """Add to its usage, and to that of each node above it."""
        with self._tree_lock:
            self.usage += used
            if self.parent:
                self.parent.charge(used)

    def __enter__(self) -> Self:
        current_node.set(self)
        return self

    def __exit__(self, _: object = None, error: BaseException | None = None, *__: object) -> None:
        current_node.set(self._outer)
        with self._tree_lock:
            self._end({"error": str(error) or type(error).__name__} if error else {})

    def _end(self, failure: dict[str, str]) -> None:
        for child in self._children[:]:  # What a stopped cell started unwinds later, on threads of its own.
            child._end({"error": "Stopped"})
        if self.parent and self in self.parent._children:
            self.parent._children.remove(self)
        self._flush()
        if self._id:
            totals = {"code": "ended", "seconds": round(monotonic() - self._started, 3), "usage": self.usage.to_dict()}
            payload = totals | failure | self.outcome
            if self.kind == "tool_call":
                self.events.add("tool_result", self._name, payload, self._id)
            else:
                self.events.add("status", "", payload, self._id)
        self._id, self._ended = None, True

    def _flush(self) -> None:
        if self._cut:  # The cut may have gone through a secret.
            redactor = self.events.redactor
            held = redactor.text(self._held["cell_output"], EVENT_CHARACTERS)
            end = max(redactor.safe_end(held, by_line=False), len(held) - LONGEST_SECRET)
            self._show("cell_output", held[:end])
            self._held["cell_output"] = f"\n[... {self._cut + len(held) - end:,} more characters are not shown]\n"
            self._cut = 0
        for kind, text in self._held.items():
            self._show(kind, text)
            self._held[kind] = ""

    def _show(self, kind: TextKind, text: str) -> None:
        if text and not self._ended:
            self.events.add(kind, text, {}, self.id)


def relay(event: CellEvent) -> None:
    """An interpreter's `on_event`, which shows its cells as a part of the run that they are called in."""
    node = current_node.get()
    if not node or node.kind in (None, "rlm_executing"):  # Cells outside a step only set things up.
        return
    if event.kind == "cell_output":
        node.write("cell_output", event.text)
    elif event.kind == "cell_end" and (result := event.payload["result"]):
        if result.error:
            node.outcome["error"] = result.error
        elif result.value_text:
            node.write("cell_output", f"{result.value_text}\n")
    elif event.text.startswith("_"):  # DSPy's bridge, or the start of child RLMs, which are nodes themselves.
        return
    elif event.kind == "tool_call":  # Each call has a context of its own, and its result comes in the same.
        numbered = {str(position): value for position, value in enumerate(event.payload["args"])}
        Node(node.events, "tool_call").__enter__().open(event.text, args=numbered | event.payload["kwargs"])
    elif event.kind == "tool_result":
        node.outcome |= event.payload
        node.__exit__()
