"""One RLM's steps in a record. Each is run again if that is safe, and otherwise only told to the model."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dspy
from dspy import AdapterParseError

from fleet_rlm.driver.cells import clip
from fleet_rlm.runs.dspy_private import REPLEntry
from fleet_rlm.runs.replay import Place, ReplayedCell, Row, at, noting_failure, stored
from fleet_rlm.sandbox.results import Submission

STOPPED = "[Stopped before its end.]"
_NOTE_CHARACTERS = 1000


class Trail:
    """In a run that is not recorded, there is none."""

    def __init__(self, place: Place, *, is_root: bool) -> None:
        self._replay, self._is_root = place.replay, is_root
        self._own = self._place = place.inner(owner=place.name, calls=Counter())
        self._lost_since = ""
        self._is_loss_told = False
        self._notes: list[str] = []

    def earlier_turns(self, run_cell: Callable[[str, str, list[str]], Any]) -> Iterator[tuple[str, REPLEntry]]:
        """Bring back the variables of the questions that this one follows. Gives each with its steps and answer.

        `run_cell` takes the code, its question, and the fields that it submitted.
        """
        rows = self._replay.rows
        for turn in map(str, range(int(self._own.name) if self._is_root else 0)):
            question = rows.get(("request", turn), {}).get("question", "")
            self._place = Place(self._replay, turn, turn, is_closed=True)
            for number in itertools.takewhile(lambda number: self._row("plan", number), itertools.count(1)):
                plan = self._row("plan", number)
                if code := self._replay.local(plan.get("code", "")):
                    before = self._result(self._row("end", number))
                    fields = list(before.output) if isinstance(before, Submission) else []
                    result = self.cell(number, partial(run_cell, code, question, fields))
                    output = f"FINAL: {result.output}" if isinstance(result, dspy.FinalOutput) else str(result or "")
                    yield question, REPLEntry(reasoning=plan["reasoning"], code=code, output=output)
            answer = rows.get(("answer", turn), {}).get("text", "None: the run was stopped.")
            yield question, REPLEntry(code="", output=f"[The user asked: {question}]\n[Your answer: {answer}]")
        self._place = self._own

    def plan(self, number: int, ask: Callable[[], dspy.Prediction], tell: Callable[[str], None]) -> dspy.Prediction:
        """The recorded plan of this step, or else a new one. Before it is asked for, `tell` gets what is new."""
        replay, row = self._replay, self._row("plan", number)
        if "code" in row:
            return dspy.Prediction(reasoning=replay.local(row["reasoning"]), code=replay.local(row["code"]))
        if row and self._row("plan", number + 1):
            raise AdapterParseError("", dspy.Signature, row["unreadable"])
        if self._place.is_closed:
            raise self._place.refuse()
        if self._notes:
            tell("\n".join(["[This is a new sandbox.]", *self._notes]))
            self._notes = []
        try:
            with at(None):
                action = ask()
        except AdapterParseError as error:
            replay.write("plan", self._name(number), unreadable=clip(str(error.lm_response), _NOTE_CHARACTERS))
            raise
        planned = {"reasoning": str(action.reasoning or ""), "code": str(action.code or "")}
        replay.write("plan", self._name(number), **planned, inputs=replay.inputs, is_sealed=replay.is_sealed)
        return action

    def cell(self, number: int, run: Callable[[], Any]) -> Any:
        """The result of this step's code. Once the model has seen one, it stays, as later plans rest on it."""
        name, plan, end = self._name(number), self._row("plan", number), self._row("end", number)
        if "code" not in plan:
            return self._run(self._place.inner(name=name, cell=None), run)
        if why := self._why_not_again(plan, end):
            return self._tell(number, why)
        is_seen = self._place.is_closed or bool(self._row("plan", number + 1))
        is_closed = is_seen or ("value" in end and not end["fell_short"])
        if is_seen and "value" not in end:
            return self._tell(number, "its end is not in the record")
        calls = self._place.calls.copy()
        tools = self._replay.record.of_kind("tool") if not is_closed else ()
        cell = ReplayedCell({row["at"] for row in tools if row.get("step") == name})
        result = self._run(self._place.inner(name=name, cell=cell, is_closed=is_closed), run)
        before = self._result(end) if is_closed else result
        if cell.has_diverged or (_is_error(result) and not _is_error(before)):
            self._place.calls = calls  # What it was answered may be asked for again.
            self._lost_since = f"it {'asked for something else' if cell.has_diverged else 'failed'} this time"
            return self._tell(number, self._lost_since)
        if isinstance(before, str) and result != before:
            self._notes.append(f"[Step {number} was run again, and now printed: {clip(str(result), _NOTE_CHARACTERS)}]")
        return before

    def _why_not_again(self, plan: Row, end: Row) -> str:
        if not plan.get("inputs"):
            return "the run has no record"
        if plan["inputs"] != self._replay.inputs:
            return "the inputs have changed"
        if not (plan["is_sealed"] and self._replay.is_sealed):
            return "with a volume or an open network, code could repeat what it did outside the sandbox"
        return self._lost_since or end.get("told") or ("its code held a key" if plan.get("masked") else "")

    def _run(self, place: Place, run: Callable[[], Any]) -> Any:
        with at(place), noting_failure(place):
            result = run()
        if not place.is_closed and not (place.cell and place.cell.has_diverged):
            is_final = isinstance(result, dspy.FinalOutput)
            value = stored(result.output if is_final else result)
            self._replay.write("end", place.name, is_final=is_final, fell_short=place.fell_short, **value)
        return result

    def _tell(self, number: int, why: str) -> Any:
        """Give the step as text. No later attempt runs it, since the steps that follow now do without it."""
        plan, end = self._row("plan", number), self._row("end", number)
        if not end.get("told"):
            self._replay.record.add(end | {"kind": "end", "at": self._name(number), "told": why})
        if not self._is_loss_told:
            self._is_loss_told = True
            gone = f"Step {number} was not replayed, because {why}. From there on, the earlier steps' variables"
            self._notes.append(f"[{gone} and the files that they wrote are gone. Make again what you need.]")
            if self._is_root:
                text = f"{gone} are gone, and the model gets those steps as text."
                self._replay.run.emit("warning", text, code="variables_gone")
        result = self._result(end)
        is_stale = plan.get("inputs") != self._replay.inputs or (end.get("fell_short") and not self._place.is_closed)
        if isinstance(result, dspy.FinalOutput) and (is_stale or self._row("plan", number + 1)):
            return f"[Submitted then: {result.output}]"
        return result

    def _result(self, end: Row) -> Any:
        if "value" not in end:
            return STOPPED
        value = self._replay.value_of(end)
        return Submission(value) if end.get("is_final") else value

    def _name(self, number: int) -> str:
        return f"{self._place.name}.{number}"

    def _row(self, kind: str, number: int) -> Row:
        return self._replay.rows.get((kind, self._name(number)), {})


def _is_error(result: object) -> bool:
    return isinstance(result, str) and result.startswith("[Error]")
