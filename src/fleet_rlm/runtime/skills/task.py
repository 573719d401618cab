"""One question about files in a sandbox, for an RLM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import dspy

from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.observed import NO_ANSWER, ObservedRLM, files_at
from fleet_rlm.runs.run import Run


@dataclass
class Task:
    run: Run
    session: DaytonaSandboxSession
    factory: Callable[[], Any]
    signature: Any
    """Its first input is the question, another is `files`, and its output is `answer`."""
    question: str
    paths: Sequence[str]
    other_inputs: dict[str, str] = field(default_factory=dict)
    depth: int = 0
    max_iters: int = 20
    instructions: str | None = None
    """The user's own, which may change what the question means."""

    def inputs(self, question: str) -> dict[str, Any]:
        first, *_ = self.signature.input_fields
        return {first: question, **self.other_inputs, "files": files_at(self.paths)}

    def explore(self, guidance: str = "", tools: Sequence[Callable[..., Any]] = ()) -> dspy.Prediction:
        """Have the model work it out."""
        signature = self.signature.with_instructions(f"{self.signature.instructions}\n\n{guidance}".strip())
        rlm = ObservedRLM(
            signature, self.run, self.factory, depth=self.depth, max_iters=self.max_iters, tools=list(tools)
        )
        prediction: dspy.Prediction = rlm(**self.inputs(self.question))
        return prediction


def stopped_before_a_step(run: Run, signature: Any, error: BudgetExceeded) -> dspy.Prediction:
    run.emit("warning", f"{error} No step has run.", code="stopped", stopped_by=error.limit)
    outputs = {name: NO_ANSWER if field.annotation is str else None for name, field in signature.output_fields.items()}
    return dspy.Prediction(**outputs, trajectory=[], stopped_by=error.limit)
