"""What the agent knows of a tool, beyond what DSPy does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import dspy

from fleet_rlm.rlm.run import Run, current_run

F = TypeVar("F", bound=Callable[..., Any])

Effect = Literal["read", "edit", "execute", "other"]
"""`edit` changes the file named by the argument `path`. `execute` returns a dict with `exit_code`."""
Risk = bool | Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Traits:
    effect: Effect = "other"
    risky: Risk = False
    """Whether a call needs the user's approval; a function decides by the arguments."""
    delegates: bool = False
    """It runs an RLM, so the mode `tools_only` leaves it out."""

    def is_risky(self, args: Mapping[str, Any]) -> bool:
        return self.risky(args) if callable(self.risky) else self.risky


def agent_tool(effect: Effect = "other", *, risky: Risk = False, delegates: bool = False) -> Callable[[F], F]:
    """Mark a function or a method as a tool. Its docstring and annotations are what the model reads."""

    def mark(function: F) -> F:
        function.traits = Traits(effect, risky, delegates)  # type: ignore[attr-defined]
        return function

    return mark


def traits_of(tool: dspy.Tool) -> Traits:
    return getattr(tool.func, "traits", Traits())


def tools_of(*owners: object) -> list[dspy.Tool]:
    """Their marked methods, in the order in which they are written."""
    members = ((owner, name, member) for owner in owners for name, member in vars(type(owner)).items())
    return [dspy.Tool(getattr(owner, name)) for owner, name, member in members if hasattr(member, "traits")]


def this_run() -> Run:
    if not (run := current_run()):
        raise RuntimeError("This tool works only in a run. Call it through the agent's execute_command.")
    return run
