"""The interpreter's contract, on every provider."""

import asyncio
import contextvars
import dataclasses
import datetime
import decimal
import gc
import math
import os
import pickle
import threading
import time
from unittest.mock import MagicMock

import dspy
import pydantic
import pytest
from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreter, CodeInterpreterError, FinalOutput

from fleet_rlm import ConfigurationError, DaytonaInterpreter, ExecutionTimeout
from fleet_rlm.runtime.agent.chat_agent import RLMReActChatAgent
from fleet_rlm.testing import MockAsyncDaytona, ScriptedLM

CLIENT = "fleet_rlm.integrations.providers.daytona.interpreter.AsyncDaytona"


def submit_42():
    interp = DaytonaInterpreter(timeout=60)
    interp.start()
    assert interp.execute("x = 42\nSUBMIT(answer=x)").answer == 42
    interp.shutdown()
    return interp


def test_with_no_key_a_bare_mock_is_never_called(monkeypatch):
    client = MagicMock()
    monkeypatch.setattr(CLIENT, client)
    assert submit_42().provider == "offline"
    with RLMReActChatAgent() as agent:
        assert agent.workspace.session.provider == "offline"
    client.assert_not_called()


def test_with_a_key_the_same_lines_run_through_the_daytona_adapter(monkeypatch):
    monkeypatch.setattr(CLIENT, MockAsyncDaytona)
    monkeypatch.setenv("DAYTONA_API_KEY", "dummy")
    assert submit_42().provider == "daytona"


def test_building_one_reads_no_settings(monkeypatch):
    monkeypatch.setenv("FLEET_RLM_PROVIDER", "nonsense")
    interp = DaytonaInterpreter()
    assert isinstance(interp, CodeInterpreter)
    with pytest.raises(ConfigurationError, match="FLEET_RLM_PROVIDER"):
        interp.start()


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"provider": "nowhere"}, "provider"),
        ({"timeout": 0}, "timeout"),
        ({"execute_timeout": math.nan}, "execute_timeout"),
        ({"repo_ref": "main"}, "repo_url"),
        ({"tools": [len]}, "dict"),
        ({"tools": {"not a name": len}}, "not a name"),
        ({"sandbox_spec": {"cpu": 1}}, "a SandboxSpec, not dict"),
        ({"sub_lm": "openai/gpt"}, "sub_lm must be a model"),
    ],
)
def test_bad_keywords_are_named(keywords, cause):
    with pytest.raises(ConfigurationError, match=cause):
        DaytonaInterpreter(**keywords)


def test_the_factory_pickles_and_tells_the_model_what_it_has():
    factory = pickle.loads(pickle.dumps(DaytonaInterpreter.factory(execute_timeout=7, tools={"size": len})))
    assert "7 s" in factory.execution_instructions
    assert "chunk_by_size(text, size=200000, overlap=0)" in factory.execution_instructions
    first, second = factory(), factory()
    first.tools.clear()
    assert second.tools == {"size": len}


@pytest.mark.contract
def test_state_lasts_and_text_holds_output_and_the_last_value(interp):
    assert interp.execute("import math\ndef area(r): return math.pi * r * r") == ""
    assert interp.execute("import sys\nprint('out'); print('err', file=sys.stderr)\nround(area(2))") == "out\nerr\n13"
    assert interp.execute("'bare'") == "bare"
    assert interp.execute("import inspect\ninspect.getsource(area)") == "def area(r): return math.pi * r * r\n"


@pytest.mark.contract
def test_all_output_is_captured_and_stdin_is_empty(interp):
    code = """
import ctypes, os, subprocess
os.write(1, b"raw \\xff\\n")
subprocess.run("echo child; cat", shell=True)
ctypes.CDLL(None).puts(b"C")
try: input()
except EOFError: os.write(2, b"eof")
"""
    assert interp.execute(code) == "raw \ufffd\nchild\nC\neof"
    assert interp.execute("print('ż🙂' * 9000)") == "ż🙂" * 9000 + "\n"


@pytest.mark.parametrize("damage", ["sys.stdout.close()", "sys.stdout = io.StringIO()", "os.close(1)"])
def test_a_cell_cannot_silence_later_cells(interp, damage):
    interp.execute(f"import io, os, sys\n{damage}")
    assert interp.execute("print(1)") == "1\n"


@pytest.mark.contract
def test_submit(interp):
    result = interp.execute("SUBMIT(answer=1, output='x')\nraise ValueError")
    assert isinstance(result, FinalOutput)
    assert (result.answer, result.output) == (1, {"answer": 1, "output": "x"})
    assert interp.execute("SUBMIT(5)").output == {"output": 5}
    assert interp.execute("try: SUBMIT(a=1)\nexcept BaseException: SUBMIT(a=2)").a == 1
    assert interp.execute("try: SUBMIT(a=3)\nexcept BaseException: 1 / 0").a == 3
    interp.execute("SUBMIT = None")
    interp.output_fields = [{"name": "count", "type": "int"}, {"name": "label"}]
    assert interp.execute("SUBMIT(2, label='x')").output == {"count": 2, "label": "x"}
    for call, cause in [("1", "missing label"), ("1, 2, 3", "takes 2"), ("1, 2, count=3", "two values for count")]:
        with pytest.raises(CodeExecutionError, match=cause):
            interp.execute(f"SUBMIT({call})")


@pytest.mark.contract
def test_values_keep_their_types_both_ways(interp):
    value = {
        (1, 2): [10**5000, -(2**63), float("-inf"), {"a"}, frozenset([b"\0\xff"]), 1j, None, True],
        "$": [datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC), datetime.date.max, decimal.Decimal("1.10")],
        3: ["é" * 300_000, os.urandom(100_000), bytearray(b"x"), datetime.timedelta(-1, 5)],
    }
    interp.tools["echo"] = lambda value: value
    result = interp.execute("SUBMIT(value=echo(value), nan=float('nan'))", {"value": value})
    assert result.value == value
    assert [list(map(type, items)) for items in result.value.values()] == [list(map(type, v)) for v in value.values()]
    assert math.isnan(result.nan)


def test_models_and_dataclasses_arrive_as_dicts(interp):
    point = dataclasses.make_dataclass("Point", ["x"])(1)
    model = pydantic.create_model("Model", when=datetime.date)(when="2026-01-02")
    assert interp.run_cell("[a, b]", {"a": point, "b": model}).value == [{"x": 1}, {"when": datetime.date(2026, 1, 2)}]


def test_a_value_that_cannot_travel_is_a_recoverable_error(interp):
    interp.tools["lock"] = threading.Lock
    for code, variables, cause in [
        ("class Odd: pass\nSUBMIT(Odd())", None, "type Odd"),
        ("d = {}; d['d'] = d; SUBMIT(d)", None, "cycle"),
        ("lock()", None, "_thread.lock"),
        ("1", {"thing": object()}, "'thing'.*type object"),
    ]:
        with pytest.raises(CodeExecutionError, match=cause):
            interp.execute(code, variables)
    assert interp.run_cell("Odd").value == "<class '__main__.Odd'>"


def test_inputs_are_pristine_at_each_step_and_follow_the_host(interp):
    variables = {"docs": ["a" * 100_000, "b"], "flag": 1}
    assert interp.execute("docs.append('c'); del flag; len(docs)", variables) == "3"
    assert interp.execute("len(docs), flag", variables) == "(2, 1)"
    variables["docs"][0] = "z" * 100_000
    variables["flag"] = True
    assert interp.execute("docs[0][0], flag", variables) == "('z', True)"


@pytest.mark.contract
def test_an_error_shows_output_and_source_and_loses_no_variable(interp):
    interp.execute("def f(): return {}['k']")
    with pytest.raises(CodeExecutionError) as caught:
        interp.execute("kept = 1\nprint('before'); f()")
    text = str(caught.value)
    assert text.startswith("before\nTraceback")
    assert "line 2" in text and "print('before'); f()" in text and "def f(): return {}['k']" in text
    assert text.endswith("KeyError: 'k'") and "fleet_rlm" not in text
    with pytest.raises(SyntaxError, match=r"kept = \("):
        interp.execute("kept = (")
    for code in ("exit(3)", "raise KeyboardInterrupt", "eval('(')"):
        with pytest.raises(CodeExecutionError):
            interp.execute(code)
    assert interp.execute("kept") == "1"


@pytest.mark.contract
def test_tools_are_read_afresh_and_their_errors_can_be_caught(interp):
    interp.tools.update(add=lambda a, b=0: a + b, boom=lambda: {}["k"])
    assert interp.execute("alias = add\nadd = None\nglobals()['al' + 'ias'](1, b=2)") == "3"
    assert interp.execute("add(1), alias(2)") == "(1, 2)"
    for caught in ("KeyError", "RuntimeError"):
        assert interp.execute(f"try: boom()\nexcept {caught} as e: print(e)") == "KeyError: 'k'\n"
    del interp.tools["add"]
    for code in ("add(1)", "alias(1)"):
        with pytest.raises(CodeExecutionError, match="NameError"):
            interp.execute(code)


def test_sync_and_async_tools_overlap(interp):
    everyone = threading.Barrier(8, timeout=20)

    async def meet_async(n):
        await asyncio.to_thread(everyone.wait)
        return n

    interp.tools.update(meet=lambda n: (everyone.wait(), n)[1], meet_async=meet_async)
    code = """
from concurrent.futures import ThreadPoolExecutor
list(ThreadPoolExecutor(8).map(lambda n: (meet if n % 2 else meet_async)(n), range(8)))
"""
    assert interp.run_cell(code).value == list(range(8))


def test_a_tool_sees_the_context_of_its_execute(interp):
    scope = contextvars.ContextVar("scope")
    interp.tools["read"] = scope.get
    for value in ("first", "second"):
        scope.set(value)
        assert interp.execute("read()") == value


def test_a_tools_base_exception_leaves_execute_and_stops_the_cell(interp):
    class Stop(BaseException):
        pass

    def stop():
        raise Stop

    interp.tools["stop"] = stop
    with pytest.raises(Stop):
        interp.execute("x = 1; stop(); x = 2")
    assert interp.execute("x") == "1"


def test_a_tool_that_uses_its_own_interpreter_is_refused_rather_than_stuck(interp):
    interp.tools["again"] = lambda: interp.execute("1")
    with pytest.raises(CodeExecutionError, match="waiting for it"):
        interp.execute("again()")


def test_a_variable_or_tool_hides_a_helper(interp):
    interp.tools["grep"] = lambda: "mine"
    assert interp.execute("grep(), peek", {"peek": 1}) == "('mine', 1)"
    assert interp.execute("del peek\npeek('abc', 1, 1)") == "b"


def test_output_is_streamed_while_the_cell_runs(interp):
    events, seen = [], threading.Event()

    def observe(event):
        events.append(event)
        if event.kind == "cell_output":
            seen.set()
        raise RuntimeError("a failing observer breaks nothing")

    interp.on_event = observe
    interp.tools["was_seen"] = lambda: seen.wait(20)
    assert interp.execute("print('.', end='')\nwas_seen()") == ".\nTrue"
    assert (events[0].kind, events[-1].kind) == ("cell_start", "cell_end")
    assert sorted(event.kind for event in events[1:-1]) == ["cell_output", "tool_call", "tool_result"]


def test_a_time_out_keeps_output_and_variables(interp):
    interp.start()
    interp.execute_timeout = 0.5
    with pytest.raises(ExecutionTimeout, match=r"(?s)^so far\n.*time\.sleep\(20\).*after 0.5 s. Variables are kept"):
        interp.execute("import time\nx = 1\nprint('so far')\ntime.sleep(20)")
    interp.execute_timeout = 60
    assert interp.execute("x") == "1"


@pytest.mark.contract
def test_async_use_keeps_the_loop_free_and_runs_async_tools_on_it(provider):
    async def main():
        entered, released = asyncio.Event(), asyncio.Event()

        async def pause():
            entered.set()
            await released.wait()
            return "done"

        async with DaytonaInterpreter(tools={"pause": pause}) as interp:
            cells = asyncio.gather(interp.aexecute("pause()"), interp.aexecute("2"))
            await entered.wait()
            released.set()
            assert await cells == ["done", "2"]
            interp.tools["later"] = lambda: asyncio.sleep(0, "sync inside a loop")
            assert interp.execute("later()") == "sync inside a loop"

    asyncio.run(main())


def test_llm_query_is_counted_on_the_host(provider):
    lm = ScriptedLM(lambda prompt: prompt.strip()[-1].upper())
    with DaytonaInterpreter(sub_lm=lm, max_llm_calls=5) as interp:
        assert interp.run_cell("llm_query_batched(['a', 'b', 'c'])").value == ["A", "B", "C"]
        with pytest.raises(CodeExecutionError, match="limit exceeded"):
            interp.execute("got = []\nfor _ in range(500): got.append(llm_query('d'))")
        assert interp.run_cell("got").value == ["D", "D"]
    assert len(lm.requests) == 5


def test_llm_query_batched_is_concurrent_and_uses_the_scoped_model(interp):
    together = threading.Barrier(4, timeout=20)
    with pytest.raises(CodeExecutionError, match="DSPY_LM_MODEL"):
        interp.execute("llm_query('x')")
    with dspy.context(lm=ScriptedLM(lambda prompt: str(together.wait()))):
        assert interp.execute("sorted(llm_query_batched(['x'] * 4))") == "['0', '1', '2', '3']"


def test_shutdown_ends_a_running_cell(interp):
    interp.tools["close"] = interp.shutdown
    with pytest.raises(CodeInterpreterError, match="shut down") as caught:
        interp.execute("close()\nwhile True: pass")
    assert not isinstance(caught.value, CodeExecutionError)


def test_a_forgotten_interpreter_gives_its_sandbox_back(emulator):
    interp = DaytonaInterpreter(tools={"size": len}, on_event=lambda event: None)
    interp.execute("size('x')")
    del interp
    deadline = time.monotonic() + 20
    while emulator.sandboxes and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not emulator.sandboxes
