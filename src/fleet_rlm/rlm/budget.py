"""What a run may spend, and the count that holds it to that over all depths and threads."""

import math
import threading
from dataclasses import asdict, dataclass
from time import monotonic
from typing import Any, Literal

import dspy
from pydantic import Field, NonNegativeInt, PositiveInt

from fleet_rlm.sandbox.spec import Options

Limit = Literal["max_calls", "max_tokens", "max_cost", "max_seconds"]
Role = Literal["planner", "delegate", "wrap_up"]

TOKENS_PER_CHARACTER = 0.25
"""Stands in until a model has reported its own count."""
_WRAP_UP_SHARE = 0.15
_WRAP_UP_SECONDS = 60


class Budget(Options):
    """The limits of one `ask` or one turn. `None` is no limit."""

    max_calls: NonNegativeInt = 100
    max_tokens: PositiveInt | None = None
    max_cost: float | None = Field(None, gt=0, allow_inf_nan=False)
    """In US dollars."""
    max_seconds: float | None = Field(None, gt=0, le=10**7)
    max_depth: NonNegativeInt = 2
    max_delegations: NonNegativeInt = 8
    """Child RLMs, at all depths together."""


@dataclass(frozen=True)
class Usage:
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars. `None` if a model was used whose price DSPy does not know."""

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"total_tokens": self.total_tokens}


class BudgetExceeded(dspy.LMError):
    def __init__(self, limit: Limit, message: str) -> None:
        super().__init__(message)
        self.limit = limit


class Meter:
    """Admits a call only if its estimate fits beside those in flight, and beside the last call that wraps up."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.usage = Usage()
        self.delegations = self.fallbacks = 0
        self.refusal: BudgetExceeded | None = None
        """The first one."""
        self._started = monotonic()
        self._changed = threading.Condition()
        self._in_flight: list[int] = []
        self._characters = self._longest_reply = self._longest_plan = 0
        self._dollars_per_token = 0.0

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    def seconds_left(self, role: Role = "planner") -> float | None:
        if (limit := self.budget.max_seconds) is None:
            return None
        kept = 0 if role == "wrap_up" else min(limit * _WRAP_UP_SHARE, _WRAP_UP_SECONDS)
        return max(0, limit - kept - self.seconds)

    def out_of_time(self) -> BudgetExceeded:
        return self._refuse("max_seconds")

    def can_wrap_up(self) -> bool:
        with self._changed:
            return not self._exceeded([self._longest_plan], "wrap_up")

    def check_batch(self, calls: int) -> None:
        """Refuse a batch whole, before any of it is paid for."""
        if calls > (left := self.budget.max_calls - self.usage.calls - bool(self._longest_plan)):
            raise RuntimeError(
                f"LLM call limit exceeded: this needs {calls} calls, and {max(left, 0)} of {self.budget.max_calls} are "
                "left. Ask for fewer, or work with the results that you have."
            )

    def reserve(self, characters: int, role: Role) -> None:
        """Admit a call with a prompt of this size. `settle` must follow."""
        with self._changed:
            while limit := self._exceeded([*self._in_flight, characters], role):
                if self._exceeded([characters], role):
                    raise self._refuse(limit)
                self._changed.wait(self.seconds_left(role))  # Those in flight may use less than their estimates.
            self._in_flight.append(characters)
            if role == "planner":
                self._longest_plan = max(self._longest_plan, characters)

    def settle(self, characters: int, used: Usage) -> None:
        with self._changed:
            self._in_flight.remove(characters)
            self.usage += used
            if used.total_tokens:
                self._characters += characters
                self._longest_reply = max(self._longest_reply, used.output_tokens)
                self._dollars_per_token = max(self._dollars_per_token, (used.cost or 0) / used.total_tokens)
            self._changed.notify_all()

    def count_delegations(self, count: int, depth: int) -> None:
        """Admit this many child RLMs at this depth: all of them, or none."""
        with self._changed:
            if depth > self.budget.max_depth:
                raise RuntimeError(
                    f"No child RLM can start here: the depth limit is {self.budget.max_depth} (max_depth). "
                    "Use Python, or llm_query."
                )
            if count > (left := self.budget.max_delegations - self.delegations):
                raise RuntimeError(
                    f"This needs {count} child RLMs, and {left} of {self.budget.max_delegations} are left "
                    "(max_delegations). None was started. Use fewer and larger parts, or llm_query_batched."
                )
            self.delegations += count

    def count_fallback(self) -> None:
        with self._changed:
            self.fallbacks += 1

    def _exceeded(self, prompts: list[int], role: Role) -> Limit | None:
        if self._longest_plan and role != "wrap_up":
            prompts = [*prompts, max(self._longest_plan, prompts[-1] if role == "planner" else 0)]
        ratio = self.usage.input_tokens / self._characters if self._characters else TOKENS_PER_CHARACTER
        tokens = math.ceil(sum(prompts) * ratio) + len(prompts) * self._longest_reply
        budget, cost = self.budget, self.usage.cost
        if self.seconds_left(role) == 0:
            return "max_seconds"
        if self.usage.calls + len(prompts) > budget.max_calls:
            return "max_calls"
        if budget.max_tokens and self.usage.total_tokens + tokens > budget.max_tokens:
            return "max_tokens"
        if budget.max_cost and (cost is None or cost + tokens * self._dollars_per_token > budget.max_cost):
            return "max_cost"
        return None

    def _refuse(self, limit: Limit) -> BudgetExceeded:
        what = {"max_calls": "LLM call", "max_tokens": "Token", "max_cost": "Cost", "max_seconds": "Time"}[limit]
        message = f"{what} limit exceeded: there is no room for more within {limit}={getattr(self.budget, limit):g}."
        if limit == "max_cost" and self.usage.cost is None:
            message = "The model's price is not known, so max_cost cannot be kept. Use max_tokens instead."
        refusal = BudgetExceeded(limit, message)
        self.refusal = self.refusal or refusal
        return refusal
