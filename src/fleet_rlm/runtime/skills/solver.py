"""Answering with skills: replay a trusted one, test one on probation against the model, and learn from the model."""

import ast
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import dspy
import pydantic

from fleet_rlm.driver.cells import clip
from fleet_rlm.errors import ConfigurationError, SandboxError
from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.observed import has_failed
from fleet_rlm.runtime.skills.code import literals
from fleet_rlm.runtime.skills.layout import Layout
from fleet_rlm.runtime.skills.replay import ReplayFailed, replay, skill_tool, statements, survey_for, take_survey
from fleet_rlm.runtime.skills.store import PLAYBOOK, TASKS, Cell, Recipe, Skill, Skills, digest
from fleet_rlm.runtime.skills.vetting import objection
from fleet_rlm.runtime.skills.words import agree, claims
from fleet_rlm.runtime.task import Task

logger = logging.getLogger(__name__)

_ADVICE = (
    "Your code may be run again on tomorrow's files. So take paths from `files`, compute the answer in code, and "
    "never retype a number, name or position that you saw printed. Submit only what was asked, in the question's "
    "own words, and let code choose any verdict."
)
_OFFERED = 10
_NOTE_CHARACTERS = 1000


def solve(task: Task, skills: Skills | None) -> dspy.Prediction:
    """Do the task, with skills if there are any. If they cannot be read, it warns and does without."""
    try:
        attempt = _Attempt(task, skills) if skills else None
    except (OSError, ConfigurationError, SandboxError) as error:
        task.run.emit("warning", f"Skills are off for this question: {error}", code="skills_off")
        attempt = None
    return attempt.solve() if attempt else task.explore()


class _Attempt:
    def __init__(self, task: Task, skills: Skills) -> None:
        self.task, self.run, self.store, self.scope = task, task.run, skills.store, skills.scope
        answer_type = task.signature.output_fields["answer"].annotation
        schema = pydantic.TypeAdapter(answer_type).json_schema()
        self.fields = " ".join(schema.get("properties", ()))
        self.task_sig = digest(task.question.split(), schema, *filter(None, [task.instructions]))
        known = [skill for skill in self.store.skills() if skill.scope == self.scope]
        self.skill = next((skill for skill in known if skill.task_sig == self.task_sig), None)
        parts = [
            s for s in known if s.status == "trusted" and not s.recipe.builds_on(digest(self.scope, self.task_sig))
        ]
        self.offered = {skill.id: skill.recipe for skill in parts[-_OFFERED:] if skill is not self.skill}
        self.used: dict[str, Recipe] = {}
        self.row: dict[str, Any] = {"path": "llm", "status": "failed", "turns": 0, "playbook_seeded": False}
        self.notes = self.store.playbook(self.scope)
        self.started = monotonic()
        self.before = take_survey(task, self.skill.recipe.layout.anchors if self.skill else [])

    def solve(self) -> dspy.Prediction:
        try:
            prediction = self._replay_trusted() or self._explore()
            self.row["status"] = "stopped" if prediction.stopped_by else "completed"
            self._stop_clock()  # Testing is the price of learning, and must not make the model look slow.
            if self.row["path"] != "replay" and not prediction.stopped_by:
                # The answer comes first: it has had the budget, and nothing from here on may lose it.
                with suppress(BudgetExceeded, SandboxError, RecursionError):
                    self._test(prediction.answer)
                    self._learn(prediction)
            return prediction
        finally:
            self._stop_clock()
            self._save(self.store.append, TASKS, self.scope, self.task_sig, **self.row, run_id=self.run.id)

    def _stop_clock(self) -> None:
        self.row.setdefault("total_ms", round(1000 * (monotonic() - self.started)))

    def _replay_trusted(self) -> dspy.Prediction | None:
        if (skill := self.skill) and skill.status == "trusted":
            with suppress(BudgetExceeded):
                if replayed := self._try(skill, "Replaying"):
                    self.row["path"] = "replay"
                    self._announce(skill.id, "Answered")
                    return replayed
        return None

    def _test(self, own: Any) -> None:
        skill = self.skill
        if not skill or skill.status != "probation" or self.before.digest == skill.recipe.input_digest:
            return
        if not (replayed := self._try(skill, "Testing")):
            return
        if not agree(replayed.answer, own, literals(statements(skill.recipe.cells))):
            self._fail(skill, "its answer differs from the model's")
        elif digest(claims(replayed.answer)) != skill.recipe.answer_digest:  # The old answer would prove nothing.
            # If it was learnt on a day without errors, this is the first sight of the word that it looks for.
            anchors = sorted({*skill.recipe.layout.anchors, *survey_for(self.task, skill.recipe.cells).found})
            self._record("promote", skill, "it agreed with the model on new input", anchors=anchors)

    def _try(self, skill: Skill, purpose: str) -> dspy.Prediction | None:
        self.run.emit("status", f"{purpose} the skill {skill.id}", code="skill_start", skill=skill.id)
        try:
            return replay(self.task, skill.recipe, self.task.signature, self.before)
        except ReplayFailed as error:
            self._fail(skill, str(error))
            return None

    def _explore(self) -> dspy.Prediction:
        # The model that a skill is tested against must not have been shown that skill's code.
        notes = [note for sig, note in self.notes.items() if sig != self.task_sig]
        guidance = [_ADVICE, *(["What has worked here before, on other files:", *notes] if notes else [])]
        guidance += [f"use_skill({name!r}) answers: {clip(part.question, 300)}" for name, part in self.offered.items()]

        def on_use(skill_id: str) -> None:
            self.used[skill_id] = self.offered[skill_id]
            self._announce(skill_id, "A part was answered")

        self.row["playbook_seeded"] = bool(notes)
        prediction = self.task.explore(
            "\n\n".join(guidance), [skill_tool(self.task, self.offered, [], on_use)] if self.offered else []
        )
        self.row["turns"] = len(prediction.trajectory)
        return prediction

    def _announce(self, skill_id: str, what: str) -> None:
        """As a warning, which every front end shows even when it hides the steps."""
        self.run.replayed_skills.append(skill_id)
        text = f"{what} by replaying the skill {skill_id}, with no model to plan it."
        self.run.emit("warning", text, code="skill_replay", skill=skill_id)

    def _fail(self, skill: Skill, why: str) -> None:
        if skill.status == "trusted":
            self.row["path"] = "llm_fallback"
            self.run.emit("warning", f"The skill does not fit ({why}), so the model is asked.", code="skill_fallback")
            self._record("demote" if skill.failures else "failure", skill, why)
            skill.status = "quarantined" if skill.failures else "trusted"  # So that this run may replace it.
        else:
            self._record("quarantine", skill, why)
            skill.status = "quarantined"

    def _learn(self, prediction: dspy.Prediction) -> None:
        if self.skill and self.skill.status in ("probation", "trusted"):
            return
        steps = prediction.trajectory
        cells = [Cell(code=step["code"], failed=has_failed(step["output"])) for step in steps]
        before, after = self.before, survey_for(self.task, cells)
        task = " ".join([self.task.question, self.task.instructions or "", self.fields, *self.used])
        why_not = objection(task, steps, prediction.answer, before)
        if after.digest != before.digest:
            why_not = "it changed its input"
        self._note([cell.code for cell in cells if not cell.failed and not (why_not and "SUBMIT" in cell.code)])
        if why_not:
            self.row["not_learnt"] = why_not
            self.run.emit("status", f"No skill was learnt: {why_not}.", code="skill_not_learnt")
            return
        recipe = Recipe(
            question=self.task.question,
            cells=cells,
            layout=Layout.of(after, "\n".join(map(ast.unparse, statements(cells)))),
            input_digest=before.digest,
            answer_digest=digest(claims(prediction.answer)),
            parts=self.used,
        )
        old = self.skill
        if not old or old.recipe.cells != cells or (old.status != "deprecated" and old.recipe.layout.change_in(before)):
            learnt = Skill(self.scope, self.task_sig, recipe)
            self._record("edit" if self.skill else "learn", learnt, "it is on probation", recipe=recipe.model_dump())
            if self.used:
                self._record("compose", learnt, f"it builds on {', '.join(self.used)}", parts=list(self.used))

    def _note(self, codes: list[str]) -> None:
        if codes and self.task_sig not in self.notes:
            note = f"For {clip(self.task.question, 300)!r}:\n" + clip("\n".join(codes), _NOTE_CHARACTERS)
            self._save(self.store.append, PLAYBOOK, self.scope, self.task_sig, note=note)

    def _record(self, kind: str, skill: Skill, why: str, **fields: Any) -> None:
        self._save(self.store.record, kind, skill, why=why, run_id=self.run.id, **fields)
        self.run.emit("status", f"Skill {skill.id}: {kind} ({why}).", code="skill_event", event=kind, skill=skill.id)

    def _save(self, write: Callable[..., None], *arguments: Any, **fields: Any) -> None:
        try:
            write(*arguments, **fields)
        except OSError as error:  # The answer is worth more than the record of it.
            logger.warning("Skills cannot be saved in %s: %s.", self.store.folder, error.strerror)
