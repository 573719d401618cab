"""DSPy's own modules on the interpreter. Only the model is scripted."""

import asyncio
import datetime
import re
import threading
from typing import Literal

import dspy
import pydantic
import pytest
from dspy.primitives.code_interpreter import CodeInterpreterError
from dspy.primitives.sandbox_bundle import SandboxBundleError
from dspy.utils.callback import BaseCallback
from support import eventually

from fleet_rlm import DaytonaInterpreter, SandboxSpec
from fleet_rlm.testing import ScriptedLM

PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
BARE = DaytonaInterpreter.factory(sandbox_spec=SandboxSpec(snapshot="bare"))


def make_rlm(signature="text -> answer", factory=DaytonaInterpreter, **options):
    return dspy.RLM(signature, interpreter_factory=factory, **options)


def solve(rlm, *cells, **inputs):
    with dspy.context(lm=ScriptedLM.cells(*cells)):
        return rlm(**inputs)


def outputs(prediction):
    return [step["output"].strip() for step in prediction.trajectory]


def make_flex(forward, factory=DaytonaInterpreter, **options):
    flex = dspy.Flex("text -> answer", interpreter_factory=factory, **options)
    flex.load_state({"module_src": f"class Program(dspy.Module):\n    def forward(self, text):\n        {forward}"})
    return flex


@pytest.mark.contract
def test_an_rlm_works_in_steps_and_is_told_of_the_helpers(provider):
    lm = ScriptedLM.cells("hits = grep(text, 'ERROR')\nprint(len(hits))\nhits[0]", "SUBMIT(hits[-1])")
    with dspy.context(lm=lm):
        result = make_rlm(factory=DaytonaInterpreter.factory(execute_timeout=77))(text="ERROR a\nok\nERROR b")
    assert (result.answer, outputs(result)[0]) == ("ERROR b", "2\nERROR a")
    assert "`grep(text, pattern" in lm.requests[0]
    assert "77 s" in lm.requests[0]


def test_the_factory_can_be_set_for_all_of_dspy(provider):
    with dspy.context(interpreter_factory=DaytonaInterpreter):
        assert solve(dspy.RLM("text -> answer"), "SUBMIT(peek(text, 1))", text="abc").answer == "bc"


def test_the_model_sees_its_mistakes_and_goes_on(provider):
    cells = ["n = 41\nprint('before')\n{}['k']", "def (", "SUBMIT()", "SUBMIT('many')", "SUBMIT(n + 1)"]
    result = solve(make_rlm("text -> answer: int"), *cells, text="")
    raised, syntax, missing, mistyped, _ = outputs(result)
    assert all(part in raised for part in ("[Error]", "before", "line 3", "KeyError"))
    assert "invalid syntax" in syntax
    assert "missing answer" in missing
    assert "int" in mistyped
    assert result.answer == 42


def test_a_time_out_and_a_crash_do_not_end_the_run(provider):
    class Impatient(DaytonaInterpreter):
        def execute(self, code, variables=None):
            self.execute_timeout = 0.3 if "while True" in code else 60
            return super().execute(code, variables)

    rlm = make_rlm(factory=Impatient, sub_lm=ScriptedLM(["pong"]))
    cells = ["kept = 'a'", "while True: pass", "import os; os._exit(1)", "SUBMIT(kept + text + llm_query('ping'))"]
    result = solve(rlm, *cells, text="b")
    assert [output.startswith("[Error]") for output in outputs(result)] == [False, True, True, False]
    assert result.answer == "abpong"


def test_inputs_are_pristine_at_each_step(provider):
    result = solve(make_rlm("items: list[int] -> answer: int"), "items.clear()", "SUBMIT(sum(items))", items=[1, 2])
    assert result.answer == 3


def test_typed_inputs_and_outputs(provider):
    class Order(pydantic.BaseModel):
        day: datetime.date
        prices: dict[int, float]

    class Check(dspy.Signature):
        order: Order = dspy.InputField()
        blob: bytes = dspy.InputField()
        later: Order = dspy.OutputField()
        verdict: Literal["paid", "due"] = dspy.OutputField()
        sizes: list[int] = dspy.OutputField()

    cell = "SUBMIT(order | {'day': order['day'].replace(year=2025)}, 'due', [len(blob), max(order['prices']), 10**20])"
    result = solve(make_rlm(Check), cell, order=Order(day="2024-03-01", prices={7: 0.5}), blob=b"ab")
    assert result.later == Order(day="2025-03-01", prices={7: 0.5})
    assert (result.verdict, result.sizes) == ("due", [2, 7, 10**20])


def test_tools_sync_async_and_failing(provider):
    def add(a: int, b: int = 1) -> int:
        return a + b

    async def double(n: int) -> int:
        await asyncio.sleep(0)
        return 2 * n

    def fail() -> None:
        raise KeyError("gone")

    rlm = make_rlm("text -> answer: int", tools=[add, double, fail])
    result = solve(rlm, "n = add(1, b=2)\nfail()", "SUBMIT(double(add(n)))", text="")
    assert "gone" in outputs(result)[0]
    assert result.answer == 8


def test_a_batch_is_concurrent_and_in_order(provider):
    all_asked = threading.Barrier(4, timeout=30)

    def reply(prompt):
        all_asked.wait()
        return RuntimeError("refused") if prompt == "c" else prompt.upper()

    rlm = make_rlm("text -> answer: list[str]", sub_lm=ScriptedLM(reply))
    a, b, c, d = solve(rlm, "SUBMIT(llm_query_batched(list(text)))", text="abcd").answer
    assert (a, b, d) == ("A", "B", "D")
    assert c.startswith("[ERROR]")


def test_queries_from_threads_overlap(provider):
    all_asked = threading.Barrier(3, timeout=30)
    rlm = make_rlm(sub_lm=ScriptedLM(lambda prompt: (all_asked.wait(), prompt.upper())[1]))
    cell = "from concurrent.futures import *\nSUBMIT(''.join(ThreadPoolExecutor(3).map(llm_query, text)))"
    assert solve(rlm, cell, text="abc").answer == "ABC"


def test_the_host_counts_the_budget_and_the_work_so_far_is_kept(provider):
    sub_lm = ScriptedLM(str.upper)
    cells = [
        "got = llm_query_batched(['a', 'b'])\nfor _ in range(500): got.append(llm_query('c'))",
        "SUBMIT(''.join(got))",
    ]
    result = solve(make_rlm(sub_lm=sub_lm, max_llm_calls=5), *cells, text="")
    assert "LLM call limit exceeded" in outputs(result)[0]
    assert (result.answer, len(sub_lm.requests)) == ("ABCCC", 5)


@pytest.mark.slow
def test_an_image_goes_in_to_the_sub_model_and_out(provider):
    sub_lm = ScriptedLM(["a red dot"])
    rlm = make_rlm("photo: dspy.Image -> caption, same: dspy.Image", sub_lm=sub_lm)
    result = solve(rlm, "SUBMIT(llm_query(['What is this?', photo]), photo)", photo=dspy.Image(PIXEL))
    assert (result.caption, result.same.url) == ("a red dot", PIXEL)
    assert sub_lm.requests == ["What is this?\n\n[image]"]


class Numbers(dspy.SandboxSerializable):
    def __init__(self, content):
        self.content = content

    def sandbox_setup(self):
        return "import array"

    def to_sandbox(self):
        return self.content

    def sandbox_assignment(self, var_name, data_expr):
        return f"{var_name} = array.array('B', {data_expr})"

    def rlm_preview(self, max_chars=500):
        return "some numbers"


def test_a_sandbox_serializable_is_rebuilt_once(provider):
    rlm = make_rlm("numbers -> answer: int")
    result = solve(rlm, "numbers.append(1)", "SUBMIT(sum(numbers))", numbers=Numbers(bytes([255, 254, 0])))
    assert result.answer == 510


def test_a_predict_in_the_sandbox_uses_the_hosts_model_and_budget(provider):
    sub_lm = ScriptedLM([{"size": 3}])
    ask = "dspy.Predict('word -> size: int')(word=text).size"
    rlm = make_rlm("text -> answer: int", sub_lm=sub_lm, max_llm_calls=1)
    result = solve(rlm, f"import dspy\nsize = {ask}", ask, "SUBMIT(size + 1)", text="żółw")
    assert "limit exceeded" in outputs(result)[1]
    assert result.answer == 4
    assert "żółw" in sub_lm.requests[0]


def test_a_nested_rlm_has_its_own_variables(provider):
    child = ScriptedLM.cells("mine = word.upper()", "SUBMIT(f\"{mine} {'secret' in globals()}\")")
    cell = "import dspy\nsecret = 1\nSUBMIT(dspy.RLM('word -> loud')(word=text).loud)"
    assert solve(make_rlm(sub_lm=child), cell, text="hi").answer == "HI False"


def test_flex_runs_its_baseline(provider):
    flex = dspy.Flex("text -> size: int", interpreter_factory=DaytonaInterpreter)
    with dspy.context(lm=ScriptedLM([{"size": 3}])):
        assert flex(text="abc").size == 3


def test_flex_may_print_call_tools_and_return_more_than_a_cell_can_show(provider):
    def shout(text: str) -> str:
        return text.upper()

    flex = make_flex("print('noise'); return dspy.Prediction(answer=shout(text) * 1_000_000)", tools=[shout])
    assert flex(text='ż"\n').answer == 'Ż"\n' * 1_000_000


def test_flex_raises_the_models_own_error(provider):
    flex = make_flex("return dspy.Predict('text -> answer')(text=text)")
    with dspy.context(lm=ScriptedLM([dspy.lm15.RateLimitError("slow down")])), pytest.raises(dspy.LMRateLimitError):
        flex(text="")


def test_a_pool_hands_out_a_started_interpreter(provider):
    made = []

    def factory():
        interp = DaytonaInterpreter()
        made.append(interp)
        if len(made) > 1:
            raise RuntimeError("One is enough, and a refill would outlast the test.")
        interp.execute("warm = 'yes'")
        return interp

    with dspy.InterpreterPool(factory, size=1) as pool:
        eventually(lambda: not pool._ready.empty())
        rlm = make_rlm(factory=pool, sub_lm=ScriptedLM([{"answer": "!"}]))
        cell = "import dspy\nSUBMIT(warm + dspy.Predict('text -> answer')(text=text).answer)"
        assert solve(rlm, cell, text="").answer == "yes!"


def test_runs_in_parallel_do_not_mix(provider):
    lm = ScriptedLM(lambda prompt: {"plan": "Go.", "code": "SUBMIT(text * 2)"})
    with dspy.context(lm=lm):
        results = make_rlm().batch([dspy.Example(text=text).with_inputs("text") for text in "abc"], num_threads=3)
    assert [result.answer for result in results] == ["aa", "bb", "cc"]


def test_aforward(provider):
    async def fetch() -> str:
        await asyncio.sleep(0)
        return "b"

    rlm = make_rlm(tools=[fetch], sub_lm=ScriptedLM(["c"]))
    with dspy.context(lm=ScriptedLM.cells("SUBMIT(text + fetch() + llm_query('?'))")):
        assert asyncio.run(rlm.acall(text="a")).answer == "abc"


@pytest.mark.parametrize("is_async_program", [False, True])
def test_streamify_streams_the_code_and_sub_queries_still_work(provider, is_async_program):
    cell = "SUBMIT(llm_query('a') + ''.join(llm_query_batched(['b', 'c'])))"
    rlm = make_rlm(sub_lm=ScriptedLM(str.upper))
    listener = dspy.streaming.StreamListener("code", rlm.generate_action, "generate_action", allow_reuse=True)
    program = dspy.streamify(rlm, stream_listeners=[listener], is_async_program=is_async_program)

    async def collect():
        return [item async for item in program(text="")]

    with dspy.context(lm=ScriptedLM.cells(cell)):
        *items, result = asyncio.run(collect())
    assert "".join(item.chunk for item in items if isinstance(item, dspy.streaming.StreamResponse)) == cell
    assert result.answer == "ABC"


class Recorder(BaseCallback):
    def __init__(self):
        self.seen = []

    def on_interpreter_startup_start(self, call_id, instance, inputs):
        self.seen.append("start")

    def on_interpreter_execute_start(self, call_id, instance, inputs):
        self.seen.append(inputs["code"].splitlines()[-1])

    def on_interpreter_tool_call_start(self, call_id, instance, inputs):
        self.seen.append(inputs["tool_name"])

    def on_lm_start(self, call_id, instance, inputs):
        self.seen.append("lm")

    def on_interpreter_shutdown_start(self, call_id, instance, inputs):
        self.seen.append("shutdown")


def test_callbacks_see_the_whole_run(provider):
    cell, everywhere, on_instance = "SUBMIT(llm_query('?'))", Recorder(), Recorder()
    rlm = make_rlm(factory=DaytonaInterpreter.factory(callbacks=[on_instance]), sub_lm=ScriptedLM(["!"]))
    with dspy.context(callbacks=[everywhere]):
        solve(rlm, cell, text="")
    assert everywhere.seen[0] == on_instance.seen[0] == "start"
    assert everywhere.seen[-5:] == ["lm", cell, "llm_query", "lm", "shutdown"]
    assert on_instance.seen[-3:] == [cell, "llm_query", "shutdown"]


def test_usage_includes_sub_queries(provider):
    sub_lm = ScriptedLM(lambda prompt: "one two three").copy(model="sub")
    with dspy.context(track_usage=True):
        result = solve(make_rlm(sub_lm=sub_lm), "llm_query_batched(['a', 'b'])", "SUBMIT(llm_query('c'))", text="")
    usage = result.get_lm_usage()
    assert usage["sub"]["completion_tokens"] == 9
    assert usage["scripted"]["completion_tokens"] > 0


def test_a_tool_runs_in_the_dspy_context_of_its_own_cell(provider):
    def ask():
        return dspy.settings.lm("?")[0]

    async def ask_async():
        return (await dspy.settings.lm.acall("?"))[0]

    with DaytonaInterpreter(tools={"ask": ask, "ask_async": ask_async}) as interp:
        for name in ("first", "second"):
            with dspy.context(lm=ScriptedLM([name] * 3)):
                assert interp.execute("SUBMIT(all=[ask(), ask_async(), llm_query('?')])").all == [name] * 3


def test_one_sandbox_serves_several_runs(provider):
    class Kept(DaytonaInterpreter):
        def shutdown(self):
            """DSPy shuts down whatever a factory gives it."""

    kept = Kept()
    try:
        first = make_rlm(factory=lambda: kept, sub_lm=ScriptedLM(["one"]))
        second = make_rlm("text -> words: list[str]", factory=lambda: kept, sub_lm=ScriptedLM(["two"]))
        assert solve(first, "import dspy", "earlier = llm_query('?')\nSUBMIT(earlier)", text="a").answer == "one"
        assert solve(second, "SUBMIT([earlier, llm_query('?'), text])", text="b").words == ["one", "two", "b"]
    finally:
        DaytonaInterpreter.shutdown(kept)


def test_without_dspy_in_the_image_plain_runs_work(emulator):
    lm = ScriptedLM.cells("import dspy", "SUBMIT(llm_query_batched(chunk_by_size(text, 1)))")
    with dspy.context(lm=lm):
        result = make_rlm("text -> answer: list[str]", BARE, sub_lm=ScriptedLM(str.upper))(text="ab")
    assert "No module named 'dspy'" in outputs(result)[0]
    assert result.answer == ["A", "B"]
    assert "Sub-agents" not in lm.requests[0]


def test_without_dspy_in_the_image_the_rest_says_how_to_get_it(emulator, caplog):
    advice = f"no dspy.*dspy {dspy.__version__}.*SandboxSpec"
    with pytest.raises(CodeInterpreterError, match="see the warning above"):
        solve(make_rlm("photo: dspy.Image -> answer", BARE), "SUBMIT('')", photo=dspy.Image(PIXEL))
    assert re.search(advice, caplog.text)
    with pytest.raises(SandboxBundleError, match=advice):
        make_flex("return dspy.Prediction(answer=text)", BARE)(text="")
    assert not emulator.sandboxes
