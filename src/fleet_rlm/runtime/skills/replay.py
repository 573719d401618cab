"""Running a skill's cells where a model's would run: the same sandbox, tools, types, budget and events."""

from collections.abc import Callable
from typing import Any

import dspy

from fleet_rlm.rlm.observed import ObservedRLM
from fleet_rlm.rlm.run import Run
from fleet_rlm.runtime.skills.store import Cell


class ReplayFailed(Exception):
    """The skill does not fit this input."""


def has_failed(output: str) -> bool:
    return output.startswith(("[Error]", "[Type Error]"))


class ReplayRLM(ObservedRLM):
    def __init__(self, cells: list[Cell], signature: Any, run: Run, factory: Callable[[], Any], **more: Any) -> None:
        super().__init__(signature, run, factory, max_iters=len(cells), **more)
        self._cells = cells
        self.generate_action: Any = self._next_cell

    def _next_cell(self, **_: Any) -> dspy.Prediction:
        self._check_last_cell()
        return dspy.Prediction(reasoning="Replayed from a skill.", code=self._cells[len(self._entries)].code)

    def _check_last_cell(self) -> None:
        if (done := len(self._entries)) and has_failed(output := self._entries[-1].output) != self._cells[
            done - 1
        ].failed:
            last_line = output.strip().rpartition("\n")[2][:200]
            raise ReplayFailed(
                f"cell {done} failed: {last_line}" if has_failed(output) else f"cell {done} ran otherwise"
            )

    def _wrap_up(self, reason: str) -> dspy.Prediction:
        if refusal := self._run.meter.refusal:
            raise refusal
        self._check_last_cell()
        raise ReplayFailed("it submitted no answer")
