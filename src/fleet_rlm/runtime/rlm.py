"""`RLM`: a `dspy.RLM` with a sandbox, a budget, events, and an `acall` that blocks no event loop."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import dspy

from fleet_rlm.errors import ConfigurationError, ModelError
from fleet_rlm.interpreter.arguments import check_count, check_type
from fleet_rlm.interpreter.equipment import is_sealed
from fleet_rlm.interpreter.interpreter import DaytonaInterpreter
from fleet_rlm.interpreter.session import fingerprint
from fleet_rlm.runs.budget import Budget
from fleet_rlm.runs.dspy_private import HookedRLM
from fleet_rlm.runs.events import StreamEvent
from fleet_rlm.runs.models import choose_models
from fleet_rlm.runs.nodes import relay
from fleet_rlm.runs.replay import place_in
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.continuing import Continuation, digest_of, saying_how_to_resume
from fleet_rlm.runtime.file_fields import FileFieldsRLM, with_frame_outputs
from fleet_rlm.runtime.start import start_run
from fleet_rlm.sandbox.files import StrPath
from fleet_rlm.sandbox.results import CellEvent
from fleet_rlm.threads import async_twin, in_thread

_DSPY_LLM_CALLS = 50


class RLM(FileFieldsRLM):
    """A `dspy.RLM` of which each call is a run. Its prediction also has `usage`, `stopped_by`, `files` and `run_id`.

    The arguments before the star, and `history_processor`, are DSPy's. Other keywords are `DaytonaInterpreter`'s.

    Args:
        budget: The limits of one call, with its sub-queries and children. At one, the best answer so far is returned.
            By default 100 model calls, or as many as `max_iters` and `max_llm_calls` need.
        max_llm_calls: DSPy's limit on sub-queries. By default 50, or the `max_calls` of a `budget` that is given.
        sub_lm: The model of sub-queries and child RLMs.
        interpreter_factory: A `SandboxPool`, or any factory that DSPy takes. By default `dspy.configure`'s, else ours.
        on_event: Called with each `StreamEvent` of a call. Its errors are logged.
        lm: The model that plans. By default DSPy's, else the environment's.
        runs_folder: Where to keep a log of each call. By default none is kept.
        record: Keep each call's log, model replies and tool results, so that `resume` can finish it.
    """

    def __init__(
        self,
        signature: Any,
        max_iters: int = 20,
        max_llm_calls: int | None = None,
        max_output_chars: int = 10_000,
        verbose: bool = False,
        tools: list[Callable[..., Any]] | None = None,
        sub_lm: Any = None,
        interpreter_factory: Callable[[], Any] | None = None,
        *,
        history_processor: Callable[[dspy.History], dspy.History | None] | None = None,
        budget: Budget | None = None,
        on_event: Callable[[StreamEvent], object] | None = None,
        lm: Any = None,
        runs_folder: StrPath | None = None,
        record: bool = False,
        **keywords: Any,
    ) -> None:
        check_type("record", record, bool, "True or False")
        check_type("budget", budget, Budget, "a Budget")
        check_type("on_event", on_event, Callable, "a function")
        check_type("lm", lm, dspy.BaseLM, "a model, such as dspy.LM(name)")
        check_type("sub_lm", sub_lm, Callable, "a model, such as dspy.LM(name)")
        check_count("max_iters", max_iters)
        if interpreter_factory and keywords:
            raise ConfigurationError(f"Give {', '.join(keywords)} to the interpreter_factory, or give no factory.")
        if max_llm_calls is None:
            max_llm_calls = budget.max_calls if budget else _DSPY_LLM_CALLS
        factory = interpreter_factory or DaytonaInterpreter.factory(**keywords)
        own = max_iters, max_llm_calls, max_output_chars, verbose, tools, sub_lm, factory
        HookedRLM.__init__(self, with_frame_outputs(signature), *own, history_processor=history_processor)
        if "stopped_by" in self.signature.output_fields:
            raise ConfigurationError("stopped_by tells why a run ended early. Give the output another name.")
        self.budget = budget or Budget(max_calls=max(Budget().max_calls, max_iters + max_llm_calls + 1))
        self.runs_folder, self.record = runs_folder, record
        self._on_event = _Shared(on_event)
        self._chosen_factory = factory if interpreter_factory or keywords else None
        if lm:
            self.generate_action.lm = self.extract.lm = lm

    def forward(self, **inputs: Any) -> dspy.Prediction:
        """Do one run, and wait for it."""
        return super().forward(**inputs) if hasattr(self, "_run") else self._as_a_run(inputs)

    async def aforward(self, **inputs: Any) -> dspy.Prediction:
        """As `forward`. Cancelling it stops the cell and the model call, and gives the sandbox back."""
        return await in_thread(lambda: self._as_a_run(inputs))

    def resume(self, run_id: str, /, **inputs: Any) -> dspy.Prediction:
        """Finish a recorded call that was cut short, given the same inputs. What was answered is not asked again."""
        return self._as_a_run(inputs, run_id)

    aresume = async_twin(resume)

    def within(self, run: Run, depth: int = 0) -> Self:
        """A copy for one call as a part of `run`, with that run's models and budget. It shares the predictors."""
        twin = copy.copy(self)
        twin.join(run, depth)
        return twin

    def open_interpreter(self, factory: Callable[[], Any]) -> Any:
        """Whoever made it, its cells are shown as a part of the run."""
        interpreter = super().open_interpreter(factory)
        if isinstance(interpreter, DaytonaInterpreter) and interpreter.on_event is not relay:
            interpreter.on_event = functools.partial(_relay_and, interpreter.on_event)
        if isinstance(interpreter, DaytonaInterpreter) and not self._depth and (place := place_in(self._run)):
            session = interpreter.session
            given = fingerprint(session, self._run.id)
            place.replay.enter(session.driver.greeting.root, given, is_sealed=is_sealed(session))
        return interpreter

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), history=[], callbacks=[])
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(twin), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """What is saved. Unlike a copy, it has no model's key and no observer."""
        state: dict[str, Any] = vars(self) | {"sub_lm": _without_key(self.sub_lm), "_on_event": _Shared(None)}
        del state["history"], state["callbacks"]
        for name, predictor in state.items():
            if isinstance(predictor, dspy.Predict):
                state[name] = copy.copy(predictor)
                state[name].lm = _without_key(predictor.lm)
        return state

    def _as_a_run(self, inputs: dict[str, Any], resume: str | None = None) -> dspy.Prediction:
        factory = inputs.pop("interpreter_factory", None) or self._chosen_factory or dspy.settings.interpreter_factory
        given = {name: inputs[name] for name in self.signature.input_fields if name in inputs}
        models = choose_models(self.generate_action.lm, self.sub_lm)
        request = next((value for value in given.values() if isinstance(value, str)), self.signature.instructions)
        past = Continuation("rlm", self.runs_folder, record=self.record or None, resume=resume)

        def work(run: Run) -> _Outcome:
            stamp = digest_of(given, self.signature) if past.is_recorded or resume else ""
            with past.running(run, {"question": request[:1000]}, inputs=stamp):
                prediction = FileFieldsRLM.forward(self.within(run), interpreter_factory=factory, **inputs)
            outputs = {name: prediction[name] for name in self.signature.output_fields}
            for name, value in {"usage": run.meter.usage, "files": dict(run.files.paths), "run_id": run.id}.items():
                prediction[name] = outputs.get(name, value)  # An output of the same name comes first.
            return _Outcome(prediction, outputs)

        past.claim()
        running = start_run(
            work,
            command="rlm",
            request=request,
            inputs=lambda: given,
            models=models,
            budget=self.budget,
            runs_folder=self.runs_folder,
            is_logged=bool(self.runs_folder) or past.is_recorded,
        )
        with saying_how_to_resume(running.id, self.runs_folder, "rlm.resume({!r}, **inputs)"):
            try:
                return running.result(self._on_event.value).prediction
            except ModelError as error:  # Programs and optimisers that are written for DSPy catch its own errors.
                raise error.__cause__ or error from None


@dataclass(frozen=True)
class _Shared:
    """Optimisers copy whole programs, and the copies must still report to the same observer."""

    value: Any

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class _Outcome:
    prediction: dspy.Prediction
    outputs: dict[str, Any]

    @property
    def text(self) -> str:
        return "\n".join(value for value in self.outputs.values() if isinstance(value, str))

    def to_dict(self) -> dict[str, Any]:
        return {"stopped_by": self.prediction.stopped_by, "answer": self.outputs}


def _without_key(lm: Any) -> Any:
    return lm.copy(api_key=None) if isinstance(lm, dspy.BaseLM) and "api_key" in lm.kwargs else lm


def _relay_and(observer: Callable[[CellEvent], object] | None, event: CellEvent) -> None:
    relay(event)
    if observer:
        observer(event)
