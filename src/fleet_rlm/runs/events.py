"""The one kind of event that the terminal, the WebSocket and the run log share. `docs/events.md` lists the payloads."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

EventKind = Literal[
    "assistant_token",
    "reasoning_step",
    "status",
    "warning",
    "tool_call",
    "tool_result",
    "rlm_executing",
    "cell_output",
    "memory_update",
    "hitl_request",
    "hitl_resolved",
    "final",
    "error",
    "cancelled",
]


class StreamEvent(BaseModel):
    """One thing that happened in a run. `kind` says what `text` and `payload` hold."""

    model_config = ConfigDict(frozen=True)

    kind: EventKind
    text: str = ""
    payload: dict[str, Any] = {}
    timestamp: datetime = Field(default_factory=lambda: datetime.now(UTC))
    id: str = ""
    """The run's id, a dot, and the event's number in the run, from 1."""
    parent_id: str | None = None
    """The `rlm_executing`, `reasoning_step` or `tool_call` that it is part of."""

    @property
    def is_terminal(self) -> bool:
        """Whether it is the run's last event."""
        return self.kind in ("final", "error", "cancelled")
