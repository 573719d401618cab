"""All that we use of DSPy which it does not export, under public names. A new version of DSPy may change any of it.

`tests/runs/test_dspy_private.py` tries each name, and keeps such names out of other files.
"""

import traceback
from collections.abc import Callable, Container, Coroutine
from contextlib import AbstractContextManager, closing
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import dspy
from anyio._core._eventloop import claim_worker_thread
from dspy._vendor.lm15 import serde
from dspy.adapters.utils import translate_field_type
from dspy.clients.backend_selection import select_backend
from dspy.clients.call_result import response_text
from dspy.clients.model_metadata import model_info
from dspy.clients.requests import build_request
from dspy.predict.react import _coerce_tool_calls as coerce_tool_calls
from dspy.predict.react import _ensure_tool_call_ids as ensure_tool_call_ids
from dspy.predict.rlm import (
    EXTRACT_FALLBACK,
    _crosses_wire,
    _from_repl,
    _repl_session,
    build_repl_event,
)
from dspy.predict.rlm import _strip_code_fences as strip_code_fences
from dspy.predict.rlm import logger as rlm_logger
from dspy.primitives.repl_types import REPL_ENTRY_KEY, REPLEntry, REPLHistory, REPLVariable
from dspy.primitives.sandbox_bundle import SandboxBundleError
from dspy.primitives.sandbox_guest import CALL_TOOL, INTERPRETER_TOOL, LM_TOOL, TRACE_TOOL

__all__ = [
    "REPL_ENTRY_KEY",
    "REPLEntry",
    "REPLHistory",
    "REPLVariable",
    "SandboxBundleError",
    "build_request",
    "coerce_tool_calls",
    "ensure_tool_call_ids",
    "model_info",
    "response_text",
    "select_backend",
    "serde",
    "strip_code_fences",
    "translate_field_type",
]

PRELUDE_START = 'if "__dspy_guest_spec" in globals(): '
"""How the line starts that `dspy.RLM` puts before a model's code."""
FLEX_FORWARD = "\n__dspy_run_forward("
"""In the cell that runs a `dspy.Flex`."""
BRIDGE_TOOLS = (LM_TOOL, INTERPRETER_TOOL, TRACE_TOOL)
"""Through these, DSPy in the sandbox uses objects that DSPy keeps on the host."""

T = TypeVar("T")
Step = tuple[REPLEntry, dict[str, Any] | None]
"""What a step did, and the outputs if it submitted them."""


class HookedRLM(dspy.RLM):
    """`dspy.RLM`'s loop, with its parts under public names. A subclass gives the first six."""

    _history: dspy.History | None = None

    def first_instructions(self, tools: str) -> str:
        """What `generate_action` starts with. `tools` describes the user's."""
        raise NotImplementedError

    def step_signature(self, signature: Any, environment: str, *, has_dspy: bool) -> Any:
        """The signature for this call's steps, from the predictor's own and the interpreter's instructions."""
        raise NotImplementedError

    def describe_inputs(self, inputs: dict[str, Any]) -> list[REPLVariable]:
        """What the model is told of the inputs. `load_inputs` may still add to this list."""
        raise NotImplementedError

    def load_inputs(self, repl: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        """Prepare the interpreter before the first step. Returns the inputs that DSPy is to send."""
        raise NotImplementedError

    def take_step(self, repl: Any, number: int, inputs: dict[str, Any], prompt: dict[str, Any]) -> Step:
        """Plan and run one step, counted from 1. `prompt` is the keywords for `generate_action`."""
        raise NotImplementedError

    def out_of_steps(self) -> dspy.Prediction:
        """The prediction, when `max_iters` steps have submitted nothing."""
        raise NotImplementedError

    def wait_for(self, function: Callable[[], T]) -> T:
        """Call something that prepares the interpreter, and may take long."""
        return function()

    def open_interpreter(self, factory: Callable[[], Any]) -> Any:
        """The interpreter for this call. DSPy shuts it down."""
        return factory()

    def run_code(self, execute: Callable[..., Any], code: str, inputs: dict[str, Any]) -> Any:
        """Run a model's code through an interpreter's `execute`. An error in the code comes back as text."""
        repl: Any = SimpleNamespace(execute=execute)
        return self._execute_code(repl, code, inputs)

    def read_result(self, action: dspy.Prediction, code: str, result: Any) -> Step:
        """What `run_code` gave, as a step."""
        signature: Any = self.signature
        if self.verbose:
            rlm_logger.info("Reasoning: %s\nCode:\n%s", action.reasoning, code)
        return self._process_execution_result(action, code, result, list(signature.output_fields))

    def describe_input(self, name: str, value: Any, characters: int) -> REPLVariable:
        """With a preview of this length, unless the value is of a type that DSPy has its own description of."""
        signature: Any = self.signature
        if _crosses_wire(value):
            return super()._build_variables(**{name: value})[0]
        return REPLVariable.from_value(name, value, signature.input_fields[name], characters)

    def submitted(self, value: Any) -> Any:
        """One of `SUBMIT`'s values, which DSPy has wrapped if the code imported it."""
        return _from_repl(value)

    def history_ending_in(self, outputs: dict[str, Any]) -> dspy.History:
        """The conversation so far, closed with outputs that were extracted and not submitted."""
        earlier = self._history.messages if self._history else []
        return dspy.History(messages=[*earlier, build_repl_event(None, EXTRACT_FALLBACK, outputs)])

    def _build_signatures(self) -> tuple[Any, Any]:
        action: Any
        action, extract = super()._build_signatures()
        return action.with_instructions(self.first_instructions(self._format_tool_docs(self._user_tools))), extract

    def _interpreter_context(self, tools: dict[str, Callable[..., Any]], factory: Callable[[], Any]) -> Any:
        return super()._interpreter_context(tools, lambda: self.open_interpreter(factory))

    def _build_variables(self, **inputs: Any) -> list[REPLVariable]:
        return self.describe_inputs(inputs)

    def _prepare_serializable_vars(self, inputs: dict[str, Any], repl: Any) -> dict[str, Any]:
        return self.wait_for(partial(super()._prepare_serializable_vars, self.load_inputs(repl, inputs), repl))

    def _execute_iteration(
        self,
        repl: Any,
        variables: list[REPLVariable],
        history: dspy.History,
        iteration: int,
        inputs: dict[str, Any],
        outputs: list[str],
        factory: Callable[[], Any],
        sub_agent_rules: str,
    ) -> Step:
        self._history = history
        if not iteration:  # A factory's instructions may change later, and the start of the prompt must not.
            own = getattr(self.generate_action, "signature", self._action_signature)
            environment = self._get_execution_instructions(factory)
            self._step_signature = self.step_signature(own, environment, has_dspy=bool(sub_agent_rules))
        prompt = {
            "history": history,
            "signature": self._step_signature,
            "variables_info": [variable.format() for variable in variables],
            "iteration": self._iteration_label(iteration),
        }
        return self.take_step(repl, iteration + 1, inputs, prompt)

    def _extract_fallback(self, *_: Any) -> dspy.Prediction:
        return self.out_of_steps()


class HookedReAct(dspy.ReAct):
    """`dspy.ReAct`, for a subclass that has a loop of its own."""

    def turn_budget(self, index: int | None) -> dict[str, str]:
        """The input that tells the model how many steps are left. With `None`, that it must submit now."""
        return self._turn_budget_inputs(index, self.max_iters)

    def history_event(
        self, inputs: dict[str, Any], plan: dspy.Prediction, calls: dspy.ToolCalls, results: dspy.ToolCallResults
    ) -> dict[str, Any]:
        """One step, as a message of the history."""
        return self._history_event(inputs, plan, calls, results)


class BuildsRequests:
    """For a model that stands in for another, and so has adapters ask it how a prompt becomes a request."""

    def request_for(self, prompt: Any, options: dict[str, Any] | None) -> dspy.lm15.Request:
        """The request that the model should be called with."""
        raise NotImplementedError

    def _build_adapter_request(self, prompt: Any, options: dict[str, Any] | None) -> dspy.lm15.Request:
        return self.request_for(prompt, options)


def relayed_call(tool_name: str, kwargs: dict[str, Any], tools: Container[str]) -> tuple[str, Any, Any] | None:
    """Once code imports DSPy, it calls all tools through one of its own.

    Gives the name and keywords of the one that is meant, and the function that puts a result in DSPy's form.
    """
    session = _repl_session.get()
    if session and tool_name == CALL_TOOL and (name := str(kwargs.get("tool"))) in tools:
        return name, session.decode(kwargs.get("arguments") or {}), session.encode
    return None


def streaming_here() -> AbstractContextManager[object]:
    """Has DSPy call `send_stream.send`, which must never wait, on this thread.

    DSPy sends each chunk with `anyio.from_thread.run`, which would take an event loop and two thread switches.
    """
    backend: Any = SimpleNamespace(run_async_from_thread=_run_at_once)
    return claim_worker_thread(backend, None)


def _run_at_once(function: Callable[..., Coroutine[Any, Any, Any]], args: tuple[Any, ...], token: object) -> Any:
    with closing(function(*args)) as coroutine:
        try:
            coroutine.send(None)
        except StopIteration as done:
            return done.value
    raise RuntimeError("A model is called on a thread that has no event loop to wait on.")


def input_keys(example: dspy.Example) -> Any:
    """The names that `with_inputs` was given, or `None` if it was not called."""
    return example._input_keys


def set_input_keys(example: dspy.Example, names: Any) -> None:
    """As `with_inputs`, but in place: a subclass may not survive being copied."""
    example._input_keys = names


def set_completions(prediction: dspy.Prediction, completions: Any) -> None:
    """Give a prediction the `completions` that it was chosen from, or none."""
    prediction._completions = dspy.Completions(completions) if completions else None


def error_body(error: dspy.LMError) -> str:
    """DSPy drops the body, which has Gemini's `retryDelay`. The frame that raised the error still holds it."""
    for frame, _ in traceback.walk_tb(getattr(error.__cause__, "__traceback__", None)):
        body = frame.f_locals.get("body") or getattr(frame.f_locals.get("resp"), "body", None)
        if isinstance(body, bytes):
            return body.decode(errors="replace")
    return ""
