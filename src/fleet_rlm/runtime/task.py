"""How an RLM is run over the user's files: by `ask`, the modules, `rlm_only` turns and the agent's children."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from fleet_rlm.interpreter.session import DaytonaSandboxSession
from fleet_rlm.runs.observed import files_at
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.rlm import RLM
from fleet_rlm.workspace import trees


@dataclass
class Task:
    """One job for an RLM, on files that are in the sandbox. `skills.solver.solve` may replay a skill in its place."""

    run: Run
    session: DaytonaSandboxSession
    factory: Callable[[], Any]
    signature: Any
    """It takes the files as `files` or as `paths`. For skills, its first input is the question and it has `answer`."""
    given: Mapping[str, Any]
    """Its other inputs."""
    paths: Sequence[str]
    """The files' places in the sandbox."""
    depth: int = 0
    max_iters: int = 20
    instructions: str | None = None
    """The user's own, which may change what the question means."""
    tools: Sequence[Callable[..., Any]] = ()
    is_explored: bool = False
    """The model has worked on it, so its answer is no replay."""

    @property
    def question(self) -> str:
        """What a skill is known by."""
        first, *_ = self.signature.input_fields
        return str(self.given[first])

    def inputs(self, question: str | None = None) -> dict[str, Any]:
        """All of the RLM's inputs. A replay puts the `question` of its skill in place of this task's."""
        first, *others = self.signature.input_fields
        files_input = "files" if "files" in others else "paths"
        inputs = {**self.given, files_input: files_at(self.paths)}
        return inputs if question is None else inputs | {first: question}

    def explore(self, guidance: str = "", tools: Sequence[Callable[..., Any]] = ()) -> dspy.Prediction:
        """Have the model work it out."""
        self.is_explored = True
        if project := self.session._project:
            guidance = f"{trees.guidance(project)}\n\n{guidance}".strip()
        signature = self.signature.with_instructions(f"{self.signature.instructions}\n\n{guidance}".strip())
        tools, budget = [*self.tools, *tools], self.run.meter.budget
        rlm = RLM(signature, self.max_iters, tools=tools, interpreter_factory=self.factory, budget=budget)
        prediction: dspy.Prediction = rlm.within(self.run, self.depth)(**self.inputs())
        return prediction
