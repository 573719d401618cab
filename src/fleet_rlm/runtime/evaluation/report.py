"""The result of an evaluation."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Literal

from fleet_rlm.runs.budget import Usage


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How one question went, in one mode. `score` and `citations` are from 0 to 1."""

    id: str
    mode: str
    """`rlm` or `plain`."""
    question: str
    expected: Any
    answer: Any = None
    status: Literal["answered", "stopped", "too_long", "failed"]
    problem: str | None = None
    score: float = 0.0
    citations: float = 0.0
    usage: Usage
    seconds: float
    run_id: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` gives: an outcome for each question and mode, and why any row was left out."""

    dataset: str
    model: str
    outcomes: list[Outcome]
    skipped: list[str]

    @property
    def totals(self) -> dict[str, dict[str, Any]]:
        """For each mode, over every question, the failed ones too."""
        modes = dict.fromkeys(each.mode for each in self.outcomes)
        return {mode: _total([each for each in self.outcomes if each.mode == mode]) for mode in modes}

    def to_dict(self) -> dict[str, Any]:
        """As JSON data, with the totals."""
        outcomes = [asdict(each) | {"usage": each.usage.to_dict()} for each in self.outcomes]
        return vars(self) | {"outcomes": outcomes, "totals": self.totals}


def _total(outcomes: list[Outcome]) -> dict[str, Any]:
    statuses = [each.status for each in outcomes]
    return {
        "questions": len(outcomes),
        **{status: statuses.count(status) for status in ("stopped", "too_long", "failed")},
        "score": fmean(each.score for each in outcomes),
        "citations": fmean(each.citations for each in outcomes),
        "usage": sum((each.usage for each in outcomes), Usage()).to_dict(),
        "seconds": round(sum(each.seconds for each in outcomes), 3),
    }
