"""Running a skill's cells where a model's would run: the same sandbox, tools, types, budget and events."""

import ast
from collections.abc import Callable, Sequence
from typing import Any

import dspy
from pydantic import ValidationError

from fleet_rlm.errors import SandboxError
from fleet_rlm.runs.observed import PRINTED, ObservedRLM, has_failed
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.skills.code import live, roles
from fleet_rlm.runtime.skills.layout import Survey
from fleet_rlm.runtime.skills.store import Cell, Recipe
from fleet_rlm.runtime.skills.vetting import NEUTRAL
from fleet_rlm.runtime.skills.words import stem
from fleet_rlm.runtime.task import Task

_ANCHORS = 30


class ReplayFailed(Exception):
    """The skill does not fit this input."""


def statements(cells: Sequence[Cell]) -> list[ast.stmt]:
    """The cells' statements that bear on the result, in order."""
    return [statement for body in live(cell.code for cell in cells) for statement in body]


class ReplayRLM(ObservedRLM):
    """An RLM whose steps are stored cells, with no planner."""

    def __init__(self, cells: list[Cell], signature: Any, run: Run, factory: Callable[[], Any], **more: Any) -> None:
        super().__init__(signature, run, factory, max_iters=len(cells), **more)
        self._cells = cells
        self.generate_action: Any = self._next_cell

    def _next_cell(self, **_: Any) -> dspy.Prediction:
        self._check_last_cell()
        return dspy.Prediction(reasoning="Replayed from a skill.", code=self._cells[len(self._entries)].code)

    def _check_last_cell(self) -> None:
        done = len(self._entries)
        # A stored skill may have such a cell down as failed, for what it printed.
        if not done or (output := self._entries[-1].output).startswith(PRINTED):
            return
        if has_failed(output) != self._cells[done - 1].failed:
            last_line = output.strip().rpartition("\n")[2][:200]
            raise ReplayFailed(
                f"cell {done} failed: {last_line}" if has_failed(output) else f"cell {done} ran otherwise"
            )

    def _wrap_up(self, reason: str, cause: Exception | None = None) -> dspy.Prediction:
        if refusal := self._run.meter.refusal:
            raise refusal
        self._check_last_cell()
        raise ReplayFailed("it submitted no answer")


def survey_for(task: Task, cells: Sequence[Cell]) -> Survey:
    """Look for the words that the code names, in any case: it may search without regard to that."""
    named = {word for word, role, _ in roles(statements(cells)) if role != "chosen"}
    named = {word for word in named if len(word) > 1 and stem(word) not in NEUTRAL}
    longest = sorted(named, key=lambda word: (-len(word), word))[:_ANCHORS]
    spellings = [[word, word.upper(), word.title(), word.lower()] for word in longest]
    survey = take_survey(task, list({each for ways in spellings for each in ways}))
    present = [[each for each in ways if each in survey.found] for ways in spellings]
    survey.found = [ways[0] for ways in present if ways]
    return survey


def take_survey(task: Task, anchors: Sequence[str]) -> Survey:
    """What the input looks like, and which of these words it holds."""
    reply = task.run.call(lambda: task.session.driver.job("survey", paths=list(task.paths), words=list(anchors)))
    try:
        return Survey.model_validate(reply)
    except ValidationError:
        raise SandboxError("The sandbox's reply about its files is malformed.") from None


def replay(task: Task, recipe: Recipe, signature: Any, survey: Survey) -> dspy.Prediction:
    """Run a recipe on the input that was surveyed. Raises `ReplayFailed` if it does not fit."""
    if change := recipe.layout.change_in(survey):
        raise ReplayFailed(change)
    misfits: list[ReplayFailed] = []
    tools = [skill_tool(task, recipe.parts, misfits)] if recipe.parts else []
    rlm = ReplayRLM(recipe.cells, signature, task.run, task.factory, depth=task.depth, tools=[*task.tools, *tools])
    prediction: dspy.Prediction = rlm(**task.inputs(recipe.question))
    if refusal := task.run.meter.refusal:  # Some of its queries were refused, so its answer is not whole.
        raise refusal
    if misfits:  # Its code caught the error, and went on without that part.
        raise misfits[0]
    return prediction


def skill_tool(
    task: Task, recipes: dict[str, Recipe], misfits: list[ReplayFailed], on_use: Callable[[str], None] = lambda _: None
) -> Callable[..., Any]:
    """A tool that replays one of these recipes. Each failure is also added to `misfits`."""

    def use_skill(skill_id: str) -> Any:
        """Run a proven skill on these files, with no model. Returns its answer."""
        if not (recipe := recipes.get(skill_id)):
            raise ValueError(f"The skills are {', '.join(recipes)}.")
        signature = task.signature.with_updated_fields("answer", Any)
        try:
            answer = replay(task, recipe, signature, take_survey(task, recipe.layout.anchors)).answer
        except ReplayFailed as error:
            misfits.append(error)
            raise
        on_use(skill_id)
        return answer

    return use_skill
