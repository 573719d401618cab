"""What runs' results share: the stand-in that a stopped run gives in place of an answer, and the files' paths."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dspy

from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.observed import NO_ANSWER
from fleet_rlm.runs.run import Run
from fleet_rlm.workspace.citations import SHARED_ROOTS

NO_REPLY = "I had to stop before I had a reply."


def stopped_before_a_step(run: Run, signature: Any, error: BudgetExceeded) -> dspy.Prediction:
    """Warn that a limit was met before any work, and give a stand-in for each output."""
    run.emit("warning", f"{error} No step has run.", code="stopped", stopped_by=error.limit)
    outputs = {name: NO_ANSWER if field.annotation is str else None for name, field in signature.output_fields.items()}
    return dspy.Prediction(**outputs, trajectory=[], stopped_by=error.limit)


def shown_paths(files: Mapping[str, Path]) -> dict[str, str]:
    """A run's files as JSON data. A shared server tells no client where it keeps them."""
    return {name: str(path) if SHARED_ROOTS.get() is None else name for name, path in files.items()}


def is_no_answer(answer: object) -> bool:
    """Whether it is such a stand-in, of an RLM or of a turn."""
    return answer is None or (isinstance(answer, str) and answer.startswith((NO_ANSWER, NO_REPLY)))
