"""Each of DSPy's private names does what we count on, and only one file uses them."""

import ast
import importlib
import inspect
import json
import threading
from pathlib import Path

import dspy
import pytest
from dspy import lm15
from support import refusal, step

import fleet_rlm
from fleet_rlm import DaytonaInterpreter
from fleet_rlm.runs import dspy_private as private
from fleet_rlm.testing import ScriptedLM, ScriptedServer

PACKAGE = Path(fleet_rlm.__file__).parent


def test_code_fences_are_stripped_and_another_language_is_refused():
    assert private.strip_code_fences("```python\nx = 1\n```") == "x = 1"
    with pytest.raises(SyntaxError, match="bash"):
        private.strip_code_fences("```bash\nls\n```")


def test_tool_calls_are_read_and_given_ids():
    assert private.coerce_tool_calls(None).tool_calls == []
    calls = private.coerce_tool_calls({"tool_calls": [{"name": "a", "args": {}}, {"name": "b", "args": {}}]})
    ids = {call.id for step in (0, 1) for call in private.ensure_tool_call_ids(calls, step).tool_calls}
    assert len(ids - {None}) == 4


def test_a_request_has_the_models_settings_and_finds_its_vendor():
    lm = dspy.LM("anthropic/claude-sonnet-4-5", api_key="none", max_tokens=77)
    request = private.build_request(lm, "Hello")
    assert request.config.max_tokens == 77
    backend = private.select_backend(lm, request=request)
    assert backend.native and backend.resolution.adapter == "AnthropicLM"


def test_a_stand_in_is_asked_to_build_its_requests():
    request = private.build_request(dspy.LM("openai/gpt-4o"), "Mine")

    class StandIn(private.BuildsRequests):
        def request_for(self, prompt, options):
            return request

    assert private.build_request(StandIn(), "Hello") is request


def test_the_text_of_a_response_leaves_out_thoughts():
    message = lm15.Message.assistant([lm15.ThinkingPart("Hm."), lm15.TextPart("Yes.")])
    response = lm15.Response(id=None, model="m", message=message, finish_reason="stop", usage=lm15.Usage())
    assert private.response_text(response) == "Yes."


def test_chunks_are_sent_on_the_thread_that_calls_the_model():
    threads = []

    class Sink:
        async def send(self, chunk):
            threads.append(threading.current_thread())

    with dspy.context(send_stream=Sink()), private.streaming_here():
        ScriptedLM(["One two three."])("Count.")
    assert set(threads) == {threading.current_thread()}


def test_a_models_context_window_is_known():
    assert private.model_info("openai", "gpt-4o")["max_input_tokens"] == 128_000


def test_variables_and_steps_are_shown_within_their_limits():
    variable = private.REPLVariable.from_value("text", "x" * 1000, None, 20)
    assert (variable.type_name, variable.total_length) == ("str", 1000)
    assert variable.preview in variable.format() and len(variable.preview) < 100
    entry = private.REPLEntry(code="print(text)", output="x" * 1000)
    assert entry.to_trajectory_dict()["code"] == "print(text)"
    assert "x" * 100 not in private.REPLHistory(entries=[entry], max_output_chars=20).format()


def test_examples_and_predictions_are_read_and_restored():
    example, prediction = dspy.Example(a=1, b=2), dspy.Prediction(a=1)
    assert private.input_keys(example) is None
    private.set_input_keys(example, private.input_keys(example.with_inputs("a")))
    assert dict(example.inputs().items()) == {"a": 1}
    private.set_completions(prediction, {"a": [1, 2]})
    assert prediction.completions.a == [1, 2]


def test_the_body_of_a_vendors_error_is_found():
    with ScriptedServer([refusal(400, "Only in the body.")]) as server, pytest.raises(dspy.LMError) as raised:
        dspy.LM("openai/m", api_base=server.url, api_key="none", num_retries=0, cache=False)("Hello")
    assert "Only in the body." in json.dumps(json.loads(private.error_body(raised.value)))


def test_react_counts_its_steps_and_keeps_their_results():
    react = private.HookedReAct("question -> answer", [], 3)
    assert "1 of 3" in react.turn_budget(0)["turn_budget"]
    assert "submit" in react.turn_budget(None)["turn_budget"]
    calls = private.ensure_tool_call_ids(private.coerce_tool_calls({"tool_calls": [{"name": "a", "args": {}}]}), 0)
    results = dspy.ToolCallResults.from_tool_calls_and_values(calls, ["found"], [False])
    event = react.history_event({"question": "?"}, dspy.Prediction(next_thought="Look."), calls, results)
    assert event["tool_calls"].tool_call_results.tool_call_results[0].value == "found"


class Hooked(private.HookedRLM):
    def first_instructions(self, tools):
        return "First."

    def step_signature(self, signature, environment, *, has_dspy):
        assert (signature.instructions, "search_files" in environment, has_dspy) == ("First.", True, True)
        return signature

    def describe_inputs(self, inputs):
        return [private.REPLVariable.from_value("described", "")]

    def load_inputs(self, repl, inputs):
        return inputs | {"loaded": 2}

    def take_step(self, repl, number, inputs, prompt):
        assert "described" in prompt["variables_info"][0] and str(number) in prompt["iteration"]
        action = self.generate_action(**prompt)
        return self.read_result(action, action.code, self.run_code(repl.execute, action.code, inputs))

    def out_of_steps(self):
        return dspy.Prediction(answer="out of steps")


@pytest.mark.parametrize(("code", "answer"), [("SUBMIT(word * loaded)", "abab"), ("1 / 0", "out of steps")])
def test_dspys_loop_calls_each_hook(code, answer):
    rlm = Hooked("word -> answer", 1, interpreter_factory=DaytonaInterpreter.factory(provider="offline"))
    with dspy.context(lm=ScriptedLM([step(code)])):
        assert rlm(word="ab").answer == answer


def test_an_rlm_goes_on_in_a_sandbox_that_has_no_dspy():
    class WithoutDspy(DaytonaInterpreter):
        def provide_dspy(self):
            raise private.SandboxBundleError("It has none.")

    with dspy.context(lm=ScriptedLM([step("SUBMIT(word)")])):
        rlm = dspy.RLM("word -> answer", interpreter_factory=WithoutDspy.factory(provider="offline"))
        assert rlm(word="ab").answer == "ab"


def test_dspy_still_writes_the_code_that_we_recognise():
    assert private.PRELUDE_START in inspect.getsource(importlib.import_module("dspy.predict.rlm"))
    assert private.FLEX_FORWARD.strip() in inspect.getsource(importlib.import_module("dspy.predict.flex.bridge"))


def is_exported(module, name):
    """By the package that it is taken from, or one above that."""
    parts = module.split(".")
    packages = [importlib.import_module(".".join(parts[:end])) for end in range(1, len(parts) + 1)]
    return any(hasattr(package, "__path__") and name in getattr(package, "__all__", ()) for package in packages)


def private_attributes():
    lm = dspy.LM("openai/m")
    objects = [dspy.RLM("a -> b"), dspy.ReAct("a -> b", []), dspy.Example(), dspy.Prediction(), dspy.XMLAdapter(), lm]
    names = {name for each in objects for name in [*dir(type(each)), *vars(each)]} | {"_build_adapter_request"}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def private_uses(source, attributes):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "dspy":
            yield from (alias.name for alias in node.names if not is_exported(node.module, alias.name))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("dspy."))
        elif isinstance(node, ast.Attribute) and node.attr in attributes:
            yield node.attr
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in attributes:
            yield node.name


def test_no_other_file_uses_a_private_name_of_dspy():
    attributes = private_attributes()
    uses = {
        path.relative_to(PACKAGE).as_posix(): set(private_uses(path.read_text(), attributes))
        for folder in ("runs", "interpreter", "runtime")
        for path in (PACKAGE / folder).rglob("*.py")
    }
    assert uses.pop("runs/dspy_private.py") >= {"_strip_code_fences", "REPLEntry", "_build_variables", "_input_keys"}
    assert {name: found for name, found in uses.items() if found} == {}
