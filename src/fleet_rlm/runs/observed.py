"""`dspy.RLM` as a part of a run: each step is shown, and a limit ends it with the best answer so far."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import dspy
from dspy import AdapterParseError

from fleet_rlm.driver.cells import clip
from fleet_rlm.errors import SandboxError
from fleet_rlm.runs import prompt as prompts
from fleet_rlm.runs.budget import BudgetExceeded
from fleet_rlm.runs.dspy_private import HookedRLM, REPLEntry, REPLHistory, REPLVariable, Step, strip_code_fences
from fleet_rlm.runs.metered import MeteredLM
from fleet_rlm.runs.replay import place_in
from fleet_rlm.runs.run import Run
from fleet_rlm.runs.stopping import PARSE_RETRIES, STOPS, ask_again, stop_reason, why_stopped
from fleet_rlm.runs.submitted import gathered, parts_of
from fleet_rlm.runs.trail import STOPPED, Trail

NO_ANSWER = "There is no answer yet."
PRINTED = "[The code ran without an error, and printed:]\n"
"""Goes before output that would pass for the mark of a failure."""
_PREVIEW_CHARACTERS = 8000
_SHORT_OUTPUT_CHARACTERS = 500
_METERED = {"lm": None}
"""Has a predictor use the context's model, which is metered, even after `set_lm`."""


@dataclass(frozen=True)
class Resident:
    """An input that is in the sandbox already, and never passes through the host."""

    code: str
    """An expression for its value."""
    describer: str = "_preview"
    """The sandbox's function that gives the value's type, length and preview."""


def files_at(paths: Sequence[str]) -> Resident:
    """A list of the sandbox's files and folders, of which the model sees sizes and previews."""
    return Resident(f"_enter_files({list(paths)!r})", "_preview_files")


def has_failed(output: str) -> bool:
    """How DSPy marks a step's output."""
    return output.startswith(("[Error]", "[Type Error]"))


def _execute(repl: Any, code: str, variables: dict[str, Any]) -> Any:
    result = repl.execute(code, variables=variables)
    return PRINTED + result if isinstance(result, str) and has_failed(result) else result


class ObservedRLM(HookedRLM):
    """Good for one call. Its prediction has `stopped_by`. At depth 0 it leads the run; any other is a child."""

    signature: Any

    def __init__(
        self, signature: Any, run: Run, factory: Callable[[], Any], *, depth: int = 0, max_iters: int = 20, **more: Any
    ) -> None:
        super().__init__(signature, max_iters, run.meter.budget.max_calls, interpreter_factory=factory, **more)
        self.join(run, depth)

    def join(self, run: Run, depth: int) -> None:
        """Become a part of this run. All that belongs to one call is set here."""
        self.sub_lm: Any = run.delegate
        self._run, self._depth = run, depth
        self._variables: list[REPLVariable] = []
        self._entries: list[REPLEntry] = []
        self._earlier_answers: list[REPLEntry] = []
        self._unreadable = 0
        self._queries = self.max_llm_calls
        self._trail = None
        if place := place_in(run):
            self._trail = Trail(place, is_root=not depth)
            self.max_llm_calls += len(place.replay.record.of_kind("reply"))  # DSPy counts replayed calls too.

    def forward(self, **inputs: Any) -> dspy.Prediction:
        """Run it as a node of the run."""
        run = self._run
        task = next((value for value in inputs.values() if isinstance(value, str)), self.signature.instructions)
        node = run.node("rlm_executing", depth=self._depth)
        with node.open(task, depth=self._depth), dspy.context(lm=self._model()):
            try:
                prediction = super().forward(**inputs)
            except STOPS as error:
                has_worked = any(entry.code for entry in self._entries)
                if self._depth or not (has_worked or isinstance(error, BudgetExceeded)):
                    raise
                prediction = self._wrap_up(stop_reason(error), error)
            refusal = None if self._depth else run.meter.refusal
            prediction.stopped_by = prediction.get("stopped_by") or (refusal and refusal.limit)
            outputs = {name: prediction[name] for name in self.signature.output_fields}
            node.outcome = {"result": outputs, "stopped_by": prediction.stopped_by}
            return prediction

    def _model(self, *, to_wrap_up: bool = False) -> MeteredLM:
        if self._depth:
            return self._run.delegate
        return self._run.closer if to_wrap_up else self._run.planner

    def wait_for(self, function: Callable[[], Any]) -> Any:
        """Until the run is cancelled or out of time."""
        return self._run.call(function)

    def open_interpreter(self, factory: Callable[[], Any]) -> Any:
        """Within the run's time, as it may wait for a pool or for a new sandbox."""

        def started() -> Any:
            interpreter = factory()
            try:
                interpreter.start()
            except BaseException:
                interpreter.shutdown()
                raise
            return interpreter

        return self._run.call(started, grace=None)

    def first_instructions(self, tools: str) -> str:
        """The task, and how to go about it."""
        return prompts.task_instructions(self.signature, tools)

    def step_signature(self, signature: Any, environment: str, *, has_dspy: bool) -> Any:
        """With the sandbox, the delegate and the limits of this run."""
        limits = prompts.limits(self._run.meter.budget, self._queries, self.max_output_chars, self._depth)
        signature = prompts.step_signature(
            signature, [environment, prompts.delegation(self.sub_lm, has_dspy=has_dspy), limits]
        )
        fixed = len(signature.instructions) + sum(len(variable.format()) for variable in self._variables)
        self._window = prompts.Window(self._model(), fixed)
        return signature

    def describe_inputs(self, inputs: dict[str, Any]) -> list[REPLVariable]:
        """Those that the host has. A `Resident` is described once it is loaded."""
        self._variables = [
            self.describe_input(name, value, _PREVIEW_CHARACTERS)
            for name, value in inputs.items()
            if not isinstance(value, Resident)
        ]
        return self._variables

    def load_inputs(self, repl: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Bind each `Resident` to its name, and return the other inputs."""
        if parts_of(self.signature) and hasattr(repl, "run_cell"):
            repl.output_fields = None  # Our sandbox would refuse the parts' names.
        for name, value in inputs.items():
            if isinstance(value, Resident):
                self._variables.append(self._bind(repl, name, value))
        return {name: value for name, value in inputs.items() if not isinstance(value, Resident)}

    def _bind(self, repl: Any, name: str, resident: Resident) -> REPLVariable:
        result = self._run.call(lambda: repl.run_cell(f"{name} = {resident.code}\n{resident.describer}({name})"))
        match result.value:
            case str(kind), int(length), str(preview):
                blank = REPLVariable.from_value(name, "", self.signature.input_fields[name])
                preview = clip(preview, _PREVIEW_CHARACTERS)
                return blank.model_copy(update={"type_name": kind[:50], "total_length": length, "preview": preview})
        last_line = result.text.strip().rpartition("\n")[2]
        raise SandboxError(f"The input {name} could not be loaded: {last_line[:500]}")

    def take_step(self, repl: Any, number: int, inputs: dict[str, Any], prompt: dict[str, Any]) -> Step:
        """As a node of the run. A reply that cannot be read costs the step, and the model is told why."""
        if number == 1:
            self._recall(repl, inputs, prompt["history"])
        with self._run.node("reasoning_step") as step:
            try:
                action = self._plan(number, prompt)
            except AdapterParseError as error:
                self._unreadable += 1
                if self._unreadable > PARSE_RETRIES:
                    raise
                return REPLEntry(code="", output=f"[Error] {ask_again(self._run, error)}"), None
            self._unreadable = 0
            code = written = action.code or ""
            with suppress(SyntaxError):
                code = strip_code_fences(written)
            step.open(str(action.reasoning or ""), step=number, source=code)
            try:
                run_cell = partial(self._run_cell, repl, written, inputs)
                result = self._trail.cell(number, run_cell) if self._trail else run_cell()
            except BudgetExceeded:
                if step.output:
                    self._entries.append(REPLEntry(code=code, output=f"{step.output}\n{STOPPED}"))
                raise
            entry, final = self.read_result(action, code, gathered(self.signature, result))
            if has_failed(entry.output):
                step.outcome.setdefault("error", entry.output)
            elif isinstance(result, str) and not step.output:  # Other interpreters do not stream it.
                step.write("cell_output", result.removeprefix(PRINTED))
            self._entries.append(entry)
            return entry, final

    def _plan(self, number: int, prompt: dict[str, Any]) -> dspy.Prediction:
        ask, tell = partial(self._ask, **prompt), partial(prompts.add_note, prompt["history"])
        action: dspy.Prediction = self._trail.plan(number, ask, tell) if self._trail else ask()
        return action

    def _ask(self, history: dspy.History, signature: Any, variables_info: list[str], iteration: str) -> Any:
        is_shortened = self._window.make_room(history)
        while True:
            if is_shortened:
                text = "The model's context is nearly full, so old outputs were shortened. The variables stay."
                self._run.emit("warning", text, code="context_window")
            inputs = prompts.said_once(history, variables_info, iteration)
            try:
                step = partial(self.generate_action, signature=signature, **inputs, **_METERED)
                return self._model().predict(step, prompt_grows=True)
            except dspy.ContextWindowExceededError:
                if not (is_shortened := self._window.make_room(history, was_refused=True)):
                    raise

    def _run_cell(self, repl: Any, written: str, inputs: dict[str, Any]) -> Any:
        try:
            code = strip_code_fences(written)
        except SyntaxError as error:
            return f"[Error] {error}"
        return self._run.call(lambda: self.run_code(partial(_execute, repl), code, inputs))

    def _recall(self, repl: Any, inputs: dict[str, Any], history: dspy.History) -> None:
        """In a follow-up, replay the steps of the earlier questions, and show them to the model."""
        if not self._trail:
            return
        own_fields = getattr(repl, "output_fields", None)

        def run_cell(code: str, question: str, fields: list[str]) -> Any:
            repl.output_fields = [{"name": name} for name in fields] or own_fields
            result = self._run_cell(repl, code, inputs | {"question": question})
            repl.output_fields = own_fields
            return result

        asked = None
        for question, entry in self._trail.earlier_turns(run_cell):
            if entry.code and question != asked:
                prompts.add_note(history, f"[An earlier question: {clip(question, _SHORT_OUTPUT_CHARACTERS)}]")
            asked = question
            prompts.add_earlier_step(history, entry)
            if not entry.code:
                self._earlier_answers.append(entry)

    def out_of_steps(self) -> dspy.Prediction:
        """The best answer so far."""
        return self._wrap_up("max_iters")

    def _wrap_up(self, reason: str, cause: Exception | None = None) -> dspy.Prediction:
        run, fields = self._run, self.signature.output_fields
        why = why_stopped(run, reason, cause)
        run.emit("warning", f"{why} The answer is the best so far.", code="stopped", stopped_by=reason)
        last = clip(self._entries[-1].output, self.max_output_chars) if self._entries else ""
        unfinished = NO_ANSWER + (f" The last step printed:\n{last}" if last else "")
        outputs = {name: unfinished if field.annotation is str else None for name, field in fields.items()}
        shown = _SHORT_OUTPUT_CHARACTERS if reason == "context_window" else self.max_output_chars
        # With no step behind it, an answer could only be made up.
        lengths = dict.fromkeys([shown, _SHORT_OUTPUT_CHARACTERS]) if self._entries else {}
        for characters in lengths:
            steps = REPLHistory(entries=[*self._earlier_answers, *self._entries], max_output_chars=characters)
            described = [variable.format() for variable in self._variables]
            extract = partial(self.extract, variables_info=described, repl_history=steps, **_METERED)
            try:
                extracted = self._model(to_wrap_up=True).predict(extract)
                outputs = {name: extracted[name] for name in fields}
                break
            except (dspy.LMError, AdapterParseError) as error:
                if self._depth:
                    raise
                if not isinstance(error, BudgetExceeded | dspy.ContextWindowExceededError):
                    break
        trajectory = [entry.to_trajectory_dict() for entry in self._entries]
        history = self.history_ending_in(outputs)
        return dspy.Prediction(
            **outputs, history=history, final_reasoning=why, trajectory=trajectory, stopped_by=reason
        )
