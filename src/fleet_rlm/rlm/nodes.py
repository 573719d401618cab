"""The tree of a run. Each RLM, step and tool call is a node, and what happens in its context becomes its child."""

import re
from contextvars import ContextVar
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Self

from fleet_rlm.rlm.budget import Usage
from fleet_rlm.rlm.stream import EVENT_CHARACTERS
from fleet_rlm.sandbox.results import CellEvent

if TYPE_CHECKING:
    from fleet_rlm.rlm.run import Run

NodeKind = Literal["rlm_executing", "reasoning_step", "tool_call"]
TextKind = Literal["cell_output", "assistant_token"]

current_node: ContextVar["Node | None"] = ContextVar("current_node", default=None)


class Node:
    """A context manager. It is timed from its start, and shown from `open`, which a step calls once it has a plan."""

    def __init__(self, run: "Run", kind: NodeKind | None, *, depth: int | None = None) -> None:
        parent = current_node.get()
        self.run, self.kind = run, kind
        self.parent = parent if parent and parent.run is run else None
        self.depth: int = depth if depth is not None else self.parent.depth if self.parent else 0
        self.usage = Usage()
        self.outcome: dict[str, Any] = {}
        """Goes into the event that ends it."""
        self._id: str | None = None
        self._name = ""
        self._started = monotonic()
        self._held = {"cell_output": "", "assistant_token": ""}
        self._printed = 0

    @property
    def id(self) -> str | None:
        """Its opening event's or, until it has one, its parent's."""
        return self._id or (self.parent.id if self.parent else None)

    def open(self, text: str, /, **payload: Any) -> Self:
        assert self.kind
        self._flush()
        self._id, self._name = self.run.events.add(self.kind, text, payload, self.id), text
        return self

    def write(self, kind: TextKind, text: str) -> None:
        """Pass on streamed text. An unfinished line or word is held back, since it may be the start of a secret."""
        if kind == "cell_output":
            room, self._printed = max(0, EVENT_CHARACTERS - self._printed), self._printed + len(text)
            text = text if len(text) <= room else re.sub(r"(?<!\S)\S{0,200}\Z", "", text[:room])
        text = self._held[kind] + text
        end = 1 + max(map(text.rfind, "\n" if kind == "cell_output" else "\n "))
        self._held[kind] = text[end:]
        if end:
            self.run.events.add(kind, text[:end], {}, self.id)

    def __enter__(self) -> Self:
        current_node.set(self)
        return self

    def __exit__(self, _: object = None, error: BaseException | None = None, *__: object) -> None:
        current_node.set(self.parent)
        self._flush()
        if self._id:
            failure = {"error": str(error) or type(error).__name__} if error else {}
            totals = {"code": "ended", "seconds": round(monotonic() - self._started, 3), "usage": self.usage.to_dict()}
            kind, text = ("tool_result", self._name) if self.kind == "tool_call" else ("status", "")
            self.run.events.add(kind, text, totals | failure | self.outcome, self._id)  # type: ignore[arg-type]

    def _flush(self) -> None:
        if (cut := self._printed - EVENT_CHARACTERS) > 0:
            self._held["cell_output"] += f"\n[... {cut:,} more characters are not shown]\n"
        for kind in ("cell_output", "assistant_token"):
            if text := self._held[kind]:
                self.run.events.add(kind, text, {}, self.id)
                self._held[kind] = ""
        self._printed = 0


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
        Node(node.run, "tool_call").__enter__().open(event.text, args=numbered | event.payload["kwargs"])
    elif event.kind == "tool_result":
        node.outcome |= event.payload
        node.__exit__()
