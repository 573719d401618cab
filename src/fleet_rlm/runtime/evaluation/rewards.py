"""Rewards between 0 and 1, which `dspy.Refine`, `dspy.Evaluate` and GEPA can each call as they are."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import dspy

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.runs.budget import Usage
from fleet_rlm.runtime.answers import is_no_answer
from fleet_rlm.runtime.evaluation.matching import matches
from fleet_rlm.workspace.citations import CITATIONS, Citation


class Reward(ABC):
    """The base of the rewards. A subclass defines `judge`."""

    def __call__(
        self, example: Any, prediction: Any, trace: Any = None, pred_name: str | None = None, pred_trace: Any = None
    ) -> Any:
        """A float. Only GEPA names a predictor, and it then gets the reason too."""
        score, feedback = self.judge(example, prediction)
        return float(score) if pred_name is None else dspy.Prediction(score=float(score), feedback=feedback)

    @abstractmethod
    def judge(self, example: Any, prediction: Any) -> tuple[float, str]:
        """The score and the reason for it."""


class CitationReward(Reward):
    """The share of the answer's path:line citations whose lines exist and hold their quotes. With none, 0."""

    def judge(self, example: Any, prediction: Any) -> tuple[float, str]:
        """The score, and what is wrong with each citation that fails."""
        if is_no_answer(getattr(prediction, "answer", "")):  # What its last step printed may look like citations.
            return 0, "There is no answer."
        if not (citations := _citations(prediction)):
            return 0, "The answer cites nothing. Support each claim with path:line and a quote."
        failed = [each for each in citations if not each.verified or each.quote_found is False]
        wrong = [f"{each.path}:{each.line}: {each.problem}." for each in failed]
        return 1 - len(wrong) / len(citations), " ".join(wrong) or "Every citation is verified."


@dataclass(frozen=True, kw_only=True)
class MatchReward(Reward):
    """1 if the answer, without its citations, is the expected text or gives the expected number and no other."""

    expected: Any = None
    """By default the example's `answer`."""
    tolerance: float = 0
    """As a share of the expected number."""

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < 1:
            raise ConfigurationError(f"tolerance must be at least 0 and below 1, not {self.tolerance!r}.")

    def judge(self, example: Any, prediction: Any) -> tuple[float, str]:
        """The score and, for a wrong answer, what was expected."""
        if (expected := example.get("answer") if self.expected is None else self.expected) is None:
            raise ConfigurationError("The example has no answer. dspy.Refine has none: use MatchReward(expected=...).")
        answer = getattr(prediction, "answer", None)
        # A stopped run may quote what its last step printed.
        if is_no_answer(answer):
            return 0, "There is no answer."
        cited, question = [each.path for each in _citations(prediction)], str(example.get("question", ""))
        if matches(answer, expected, tolerance=self.tolerance, question=question, cited=cited):
            return 1, "The answer is right."
        return 0, f"The answer should be {expected!r}, with nothing else but citations."


@dataclass(frozen=True, kw_only=True)
class CostReward(Reward):
    """1 for a run that is free, falling in a line to 0 at `max_cost` US dollars or `max_tokens`. Unknown is 0."""

    max_cost: float | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        limits = [limit for limit in (self.max_cost, self.max_tokens) if limit is not None]
        if len(limits) != 1 or not limits[0] > 0:
            raise ConfigurationError("CostReward takes either max_cost or max_tokens, above 0.")

    def judge(self, example: Any, prediction: Any) -> tuple[float, str]:
        """The score, and what the run used."""
        usage = getattr(prediction, "usage", None)
        if isinstance(usage, Usage) and self.max_tokens:
            return max(0, 1 - usage.total_tokens / self.max_tokens), f"It used {usage.total_tokens:,} tokens."
        if isinstance(usage, Usage) and self.max_cost and usage.cost is not None:
            return max(0, 1 - usage.cost / self.max_cost), f"It cost ${usage.cost:.4f}."
        return 0, "Its cost is not known."


def _citations(prediction: Any) -> list[Citation]:
    return CITATIONS.validate_python(getattr(prediction, "citations", None) or [])
