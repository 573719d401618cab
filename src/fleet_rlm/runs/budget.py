"""What a run may spend, and the count that holds it to that over all depths and threads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from time import monotonic
from typing import Any, Literal

import dspy
from pydantic import Field, NonNegativeInt, PositiveInt

from fleet_rlm.sandbox.spec import Options

Limit = Literal["max_calls", "max_tokens", "max_cost", "max_seconds"]
Role = Literal["planner", "delegate", "wrap_up"]

TOKENS_PER_BYTE = 0.25
"""Stands in until a model has reported its own count."""
_LONG_REPLY_TOKENS = 4000
_OUTPUT_PRICE = 5
"""A token written costs about this many tokens read. DSPy gives only a call's total."""
_CACHE_SAVING = 0.9
"""The part of a token's price that a vendor's cache is taken to save."""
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
    """What model calls have used. Two can be added."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """In US dollars. `None` if a model was used whose price DSPy does not know."""
    cache_read_tokens: int = 0
    """Those of `input_tokens` that the vendor had cached. `cost` has them at their lower price."""
    cache_write_tokens: int = 0
    """Those of `input_tokens` that the vendor charged for caching."""

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.calls + other.calls,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
        )

    def to_dict(self) -> dict[str, Any]:
        """Its fields and `total_tokens`, as JSON data."""
        return asdict(self) | {"total_tokens": self.total_tokens}


def usage_from(data: Mapping[str, Any]) -> Usage:
    """From `Usage.to_dict`, also that of a release with fewer fields."""
    return Usage(**{name: data[name] for name in vars(Usage()) if name in data})


class BudgetExceeded(dspy.LMError):
    """There is no room for a call within the `Budget`. `limit` names the field."""

    def __init__(self, limit: Limit, message: str) -> None:
        super().__init__(message)
        self.limit = limit


@dataclass(frozen=True)
class Call:
    """A model call, as far as it is known beforehand."""

    role: Role
    size: int
    """Of the prompt, in bytes."""
    model: str = ""
    max_reply_tokens: int | None = None
    count: int = 1
    """With `n`, DSPy sends the prompt that many times."""


class Meter:
    """Admits a call if its estimate fits beside the call that wraps up, and the most that those in flight can use.

    So only the last call that was admitted can take a run past a limit. An estimate is the call's prompt, plus the
    longest reply so far.
    """

    def __init__(self, budget: Budget, total: "Meter | None" = None) -> None:
        """Its calls must also fit in `total`, which counts those of many runs."""
        self.budget = budget
        self._totals = [total] if total else []
        self.usage = Usage()
        self.delegations = self.fallbacks = 0
        self.refusal: BudgetExceeded | None = None
        """The first one."""
        self._started = monotonic()
        self._changed: threading.Condition = total._changed if total else threading.Condition()
        self._in_flight: list[Call] = []
        self._bytes = self._longest_reply = self._longest_plan = 0
        self._prices: dict[str, float] = {}

    @property
    def seconds(self) -> float:
        """Since the run began."""
        return monotonic() - self._started

    def seconds_left(self, role: Role = "planner") -> float | None:
        """`None` with no limit. Only `wrap_up` may use the last part of the time."""
        if (limit := self.budget.max_seconds) is None:
            return None
        kept = 0 if role == "wrap_up" else min(limit * _WRAP_UP_SHARE, _WRAP_UP_SECONDS)
        return max(0, limit - kept - self.seconds)

    def out_of_time(self) -> BudgetExceeded:
        """The error to raise when `seconds_left` is 0."""
        return self._refuse("max_seconds", self)

    def can_wrap_up(self) -> bool:
        """Whether the last call still fits."""
        with self._changed:
            return not any(meter._exceeded(Call("wrap_up", self._longest_plan)) for meter in (self, *self._totals))

    def full_limit(self) -> Limit | None:
        """The limit that leaves no room for another step, if any does."""
        with self._changed:
            return self._exceeded(Call("planner", 0))

    def check_batch(self, calls: int) -> None:
        """Refuse a batch whole, before any of it is paid for."""
        if calls > (left := self.budget.max_calls - self.usage.calls - bool(self._longest_plan)):
            raise RuntimeError(
                f"LLM call limit exceeded: this needs {calls} calls, and {max(left, 0)} of {self.budget.max_calls} are "
                "left. Ask for fewer, or work with the results that you have."
            )
        for total in self._totals:
            total.check_batch(calls)

    def reserve(self, call: Call, check: Callable[[], None]) -> None:
        """Admit a call, unless `check` raises that it is no longer wanted. `settle` must follow."""
        with self._changed:
            while True:
                check()
                for meter in self, *self._totals:
                    if limit := meter._exceeded(call):
                        raise self._refuse(limit, meter)
                # A total holds back room for one last call, not for that of each run.
                crowded = self._totals if call.role == "wrap_up" else [self, *self._totals]
                if not any(meter._must_wait(call) for meter in crowded):
                    break
                self._changed.wait()
            for meter in self, *self._totals:
                meter._in_flight.append(call)
                meter.usage += Usage(calls=call.count)
                if call.role == "planner":
                    meter._longest_plan = max(meter._longest_plan, call.size)

    def settle(self, call: Call, used: Usage) -> None:
        """Add its tokens and cost."""
        with self._changed:
            self._in_flight.remove(call)
            self.usage += used
            if used.total_tokens:
                self._bytes += call.size * call.count
                self._longest_reply = max(self._longest_reply, used.output_tokens // call.count)
                # The price to learn is that of a call which misses the cache, even if the first one hit it.
                saved = 0 if call.model in self._prices else min(used.cache_read_tokens, used.input_tokens)
                read = used.input_tokens - _CACHE_SAVING * saved
                price = (used.cost or 0) / (read + _OUTPUT_PRICE * used.output_tokens)
                self._prices[call.model] = max(self._prices.get(call.model, 0), price)
            for total in self._totals:
                total.settle(call, used)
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
        """Note that the planner was asked in place of the delegate."""
        with self._changed:
            self.fallbacks += 1

    def _must_wait(self, call: Call) -> bool:
        if self.budget.max_cost and any(other.model not in self._prices for other in self._in_flight):
            return True
        return bool(self._exceeded(call, self._in_flight))

    def _exceeded(self, call: Call, beside: Sequence[Call] = ()) -> Limit | None:
        prompts = [call.size] * min(call.count, self.budget.max_calls + 1)
        if self._longest_plan and call.role != "wrap_up":
            prompts.append(max(self._longest_plan, call.size if call.role == "planner" else 0))
        ratio = self.usage.input_tokens / self._bytes if self._bytes else TOKENS_PER_BYTE
        read, written = sum(prompts) * ratio, len(prompts) * self._longest_reply
        for other in beside:  # No token is shorter than a byte.
            read += other.count * other.size
            written += other.count * (other.max_reply_tokens or max(self._longest_reply, _LONG_REPLY_TOKENS))
        dollars = (read + _OUTPUT_PRICE * written) * max(self._prices.values(), default=0)
        budget, used = self.budget, self.usage
        if used.calls + len(prompts) > budget.max_calls:
            return "max_calls"
        if budget.max_tokens and used.total_tokens + read + written > budget.max_tokens:
            return "max_tokens"
        if budget.max_cost and (used.cost is None or used.cost + dollars > budget.max_cost):
            return "max_cost"
        return "max_seconds" if self.seconds_left(call.role) == 0 else None

    def _refuse(self, limit: Limit, meter: "Meter") -> BudgetExceeded:
        what = {"max_calls": "LLM call", "max_tokens": "Token", "max_cost": "Cost", "max_seconds": "Time"}[limit]
        within = f"{limit}={getattr(meter.budget, limit):.15g}{'' if meter is self else ' for all runs together'}"
        message = f"{what} limit exceeded: there is no room for more within {within}."
        if limit == "max_cost" and meter.usage.cost is None:
            message = "The model's price is not known, so max_cost cannot be kept. Use max_tokens instead."
        refusal = BudgetExceeded(limit, message)
        self.refusal = self.refusal or refusal
        return refusal


TOTAL_METER: ContextVar[Meter | None] = ContextVar("total_meter", default=None)
"""Runs that start while this is set are held to it together, beside their own budgets."""
