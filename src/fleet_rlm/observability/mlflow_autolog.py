"""MLflow's DSPy autolog for any program, with the interpreter's spans, which it lacks."""

from collections.abc import Mapping
from typing import Any

import dspy
from dspy.primitives.code_interpreter import FinalOutput
from dspy.utils.callback import BaseCallback

from fleet_rlm.config.concern import known_secrets
from fleet_rlm.observability.extras import load_mlflow
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.runs.stream import EVENT_CHARACTERS


def autolog(*, disable: bool = False, **options: Any) -> None:
    """Call it in place of `mlflow.dspy.autolog`, with the same keywords."""
    load_mlflow().dspy.autolog(disable=disable, **options)
    others = [callback for callback in dspy.settings.callbacks if not isinstance(callback, InterpreterSpans)]
    dspy.configure(callbacks=others if disable else [*others, InterpreterSpans()])


class InterpreterSpans(BaseCallback):
    """A tool call runs in a copy of its cell's context, so MLflow's own current span nests it across threads."""

    def __init__(self) -> None:
        self._redactor = Redactor(known_secrets())
        self._open: dict[str, tuple[Any, Any]] = {}

    def on_interpreter_execute_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Open a cell's span."""
        variables = inputs.get("variables")
        names = list(variables) if isinstance(variables, Mapping) else []
        self._start(call_id, "cell", {"code": inputs.get("code"), "variables": names})

    def on_interpreter_tool_call_start(self, call_id: str, instance: Any, inputs: dict[str, Any]) -> None:
        """Open a host tool's span, unless it has one or is our own plumbing."""
        name = inputs["tool_name"]
        # `dspy.RLM` gives a user's tool a signature and calls it as a `dspy.Tool`, which has a span already.
        is_traced = {"__signature__", "__wrapped__"} <= getattr(instance.tools.get(name), "__dict__", {}).keys()
        if not (is_traced or name.startswith("_")):
            self._start(call_id, name, {"args": inputs.get("args"), "kwargs": inputs.get("kwargs")})

    def on_interpreter_execute_end(self, call_id: str, outputs: Any, exception: BaseException | None = None) -> None:
        """Close the span, with its output or error."""
        if call_id in self._open:
            block, span = self._open.pop(call_id)
            try:
                shown = outputs.output if isinstance(outputs, FinalOutput) else outputs
                span.set_outputs(self._redactor.data(shown, EVENT_CHARACTERS))
                if exception:
                    message = self._redactor.text(f"{type(exception).__name__}: {exception}", EVENT_CHARACTERS)
                    span.set_status(load_mlflow().entities.SpanStatus("ERROR", message))
            finally:
                block.__exit__(None, None, None)

    on_interpreter_tool_call_end = on_interpreter_execute_end

    def _start(self, call_id: str, name: str, inputs: dict[str, Any]) -> None:
        mlflow = load_mlflow()
        if mlflow.get_current_active_span():  # Else autolog is not tracing, as in an optimizer.
            block = mlflow.start_span(name, "TOOL")
            self._open[call_id] = block, (span := block.__enter__())
            span.set_inputs(self._redactor.data(inputs, EVENT_CHARACTERS))
