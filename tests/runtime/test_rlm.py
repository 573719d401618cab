import asyncio
import copy
import inspect
import os
import threading
from http.server import BaseHTTPRequestHandler

import dspy
import pydantic
import pytest
from dspy.utils import BaseCallback
from support import eventually, http_server, step

from fleet_rlm import RLM, Budget, ConfigurationError, DaytonaInterpreter, SandboxPool, aask, ask
from fleet_rlm.testing import ScriptedLM, ScriptedServer

pytestmark = pytest.mark.usefixtures("clean_environment")


def always(code):
    return ScriptedLM(lambda prompt: step(code))


def examples(*numbers):
    return [dspy.Example(n=n, twice=2 * n).with_inputs("n") for n in numbers]


def is_right(example, prediction, *_):
    return float(example.twice == prediction.twice)


def test_a_call_has_dspys_results_and_a_runs_and_writes_nothing(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_RLM_HOME", str(tmp_path / "home"))
    events, lm = [], ScriptedLM([step("print(add(n, 1))"), step("SUBMIT(add(n, int(llm_query('?'))))"), "5"])

    def add(a: int, b: int) -> int:
        return a + b

    rlm = RLM("n: int -> total: int", tools=[add], on_event=events.append, execute_timeout=77)
    with dspy.context(lm=lm, track_usage=True):
        result = rlm(n=2)
    assert isinstance(rlm, dspy.RLM) and "77 s" in lm.requests[0]
    assert (result.total, result.stopped_by, result.files, result.usage.calls) == (7, None, {}, 3)
    assert len(result.trajectory) == len(result.history.messages) == 2 and len(rlm.history) == 3
    assert result.get_lm_usage()["scripted"]["prompt_tokens"] == result.usage.input_tokens
    assert [event.text for event in events if event.kind == "tool_call"] == ["add", "llm_query", "add"]
    assert [event.text for event in events if event.kind == "cell_output"] == ["3\n"]
    assert events[-1].id.startswith(result.run_id) and events[-1].payload["answer"] == {"total": 7}
    assert not (tmp_path / "home/runs").exists()


def test_a_log_is_kept_where_asked_and_an_output_keeps_its_name(tmp_path):
    result = RLM("q -> usage, files: list[str]", lm=always("SUBMIT('u', ['f'])"), runs_folder=tmp_path / "runs")(q="?")
    assert (result.usage, result.files) == ("u", ["f"])
    assert os.listdir(tmp_path / "runs") == [f"{result.run_id}.jsonl"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"budget": 5},
        {"on_event": 5},
        {"lm": "openai/x"},
        {"max_iters": 0},
        {"provider": "nowhere"},
        {"timeout": 5, "interpreter_factory": DaytonaInterpreter},
        {"signature": "q -> stopped_by"},
    ],
    ids=str,
)
def test_bad_keywords_are_refused_at_once(keywords):
    with pytest.raises(ConfigurationError):
        RLM(**{"signature": "q -> a"} | keywords)


def test_dspys_keywords_keep_their_places():
    theirs = list(inspect.signature(dspy.RLM.__init__).parameters)
    assert list(inspect.signature(RLM.__init__).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize("spender", ["llm_query('more')", "sub_rlm('more', 'text')", "nested()", "nested(True)"])
def test_the_budget_holds_for_all_that_a_call_starts(spender):
    def nested(has_own_model: bool = False) -> str:
        return RLM("q -> a", lm=lm if has_own_model else None)(q="more").a

    def reply(prompt):
        if "extract the final outputs" in prompt:
            return {"a": "so far"}
        return "text" if prompt == "more" else step(spender if "`top`" in prompt else "print(1)")

    lm = ScriptedLM(reply)
    result = RLM("top -> a", tools=[nested], budget=Budget(max_calls=6), lm=lm)(top="?")
    assert (result.a, result.stopped_by) == ("so far", "max_calls")
    assert result.usage.calls == len(lm.requests) <= 6
    assert result.history.messages[-1]["a"] == "so far" and "max_calls" in result.final_reasoning


def test_a_call_from_its_own_tool_has_its_own_variables_and_exact_usage():
    inner = []

    def again(n: int) -> int:
        inner.append(rlm(n=n))
        return inner[-1].total

    rlm = RLM("n: int -> total: int", tools=[again])
    lm = always("SUBMIT(n and n + again(n - 1))")
    with dspy.context(lm=lm):
        result = rlm(n=2)
    assert (result.total, result.usage.calls, len(lm.history)) == (3, 3, 3)
    assert inner[0].usage.input_tokens == lm.history[-1]["usage"]["prompt_tokens"]


def test_a_model_that_fails_raises_dspys_error():
    with pytest.raises(dspy.LMAuthError):
        RLM("q -> a", lm=ScriptedLM([dspy.lm15.AuthError("No.")]))(q="?")


def test_a_conversation_goes_on_from_a_stopped_call():
    lm = ScriptedLM([step("print('first' + 'step')"), {"a": "so far"}, step("SUBMIT(q)")])
    rlm = RLM("q -> a", max_iters=1, lm=lm)
    assert rlm(q="two", history=rlm(q="one").history).a == "two"
    assert "firststep" in lm.requests[-1] and "so far" in lm.requests[-1]


@pytest.mark.parametrize("way", ["constructor", "context", "call"])
def test_any_interpreter_will_do(way):
    events, factory = [], {"interpreter_factory": dspy.LocalInterpreter}
    lm = ScriptedLM([step("print(llm_query('?'))"), "hello", step("import os; SUBMIT(os.getppid())")])
    rlm = RLM("q -> a: int", lm=lm, on_event=events.append, **factory if way == "constructor" else {})
    with dspy.context(**factory if way == "context" else {}):
        result = rlm(q="?", **factory if way == "call" else {})
    assert (result.a, result.usage.calls) == (os.getpid(), 3)
    assert [event.text.strip() for event in events if event.kind == "cell_output"] == ["hello"]


class Twice(dspy.Module):
    def __init__(self, **keywords):
        self.rlm = RLM("n: int -> twice: int", **keywords)

    def forward(self, n):
        return self.rlm(n=n)


def test_callbacks_hear_of_each_part_once():
    heard = []

    class Listener(BaseCallback):
        def on_module_start(self, call_id, instance, inputs):
            heard.append(type(instance).__name__)

        def on_lm_start(self, call_id, instance, inputs):
            heard.append(type(instance).__name__)

    with dspy.context(lm=always("SUBMIT(2 * n)"), callbacks=[Listener()]):
        assert Twice()(n=2).twice == 4
    assert heard == ["Twice", "RLM", "Predict", "ScriptedLM"]


def test_evaluate_runs_it_on_threads():
    with dspy.context(lm=always("SUBMIT(2 * n)")):
        assert dspy.Evaluate(devset=examples(1, 2, 3, 4), metric=is_right, num_threads=4)(Twice()).score == 100


def test_bootstrapped_demos_reach_the_prompt_also_after_saving(tmp_path):
    class Observer:
        def __init__(self):
            self.finals = 0

        def note(self, event):
            self.finals += event.kind == "final"

    observer, lm = Observer(), always("SUBMIT(2 * n)")
    with dspy.context(lm=lm):
        optimiser = dspy.BootstrapFewShot(is_right, max_labeled_demos=0)
        tuned = optimiser.compile(Twice(on_event=observer.note), trainset=examples(4321))
        tuned.save(tmp_path / "state.json")
        tuned.save(tmp_path / "whole", save_program=True)
        (loaded := Twice()).load(tmp_path / "state.json")
        for program in tuned, loaded, dspy.load(tmp_path / "whole", allow_pickle=True):
            assert program(n=1).twice == 2
            assert "4321" in lm.requests[-1] and "SUBMIT(2 * n)" in lm.requests[-1]
    assert observer.finals == 2


def test_gepas_instructions_reach_the_prompt():
    lm = ScriptedLM(lambda prompt: step("SUBMIT(2 * n)" if "Double it." in prompt else "SUBMIT(0)"))
    optimiser = dspy.GEPA(
        is_right, max_metric_calls=6, reflection_lm=ScriptedLM(lambda _: {"new_instruction": "Double it."})
    )
    with dspy.context(lm=lm):
        tuned = optimiser.compile(Twice(), trainset=examples(1), valset=examples(2))
        assert (Twice()(n=5).twice, tuned(n=5).twice) == (0, 10)


def test_a_key_is_copied_but_never_saved(tmp_path):
    key = "sk-of-this-test"
    with ScriptedServer([step("SUBMIT(2 * n)")]) as server:
        base = server.environment["DSPY_LM_API_BASE"]
        lm = dspy.LM("openai/scripted", api_base=base, api_key=key, cache=False)
        program = Twice(lm=lm, sub_lm=lm, on_event=threading.Lock().__eq__)
        assert program(n=1).twice == 2
    program.save(tmp_path / "state.json")
    program.save(tmp_path / "whole", save_program=True)
    for saved in "state.json", "whole/program.pkl":
        assert key.encode() not in (tmp_path / saved).read_bytes()
    assert dspy.load(tmp_path / "whole", allow_pickle=True).rlm.sub_lm.model == "openai/scripted"
    for rlm in program.rlm, program.deepcopy().rlm, copy.copy(program.rlm):
        assert rlm.get_lm().kwargs["api_key"] == rlm.sub_lm.kwargs["api_key"] == key
    assert program.deepcopy().rlm.generate_action is not program.rlm.generate_action


def test_acalls_overlap_and_async_tools_run_on_the_callers_loop(provider):
    async def main():
        both, loop = asyncio.Barrier(2), asyncio.get_running_loop()

        async def meet() -> bool:
            await both.wait()
            return asyncio.get_running_loop() is loop

        rlm = RLM("q -> a: bool", tools=[meet], lm=always("SUBMIT(meet())"), execute_timeout=30, max_iters=1)
        return await asyncio.gather(rlm.acall(q="1"), rlm.acall(q="2"))

    assert [result.a for result in asyncio.run(main())] == [True, True]


@pytest.mark.slow
def test_fifty_acalls_share_a_pool_of_eight():
    async def main(rlm):
        return await asyncio.gather(*(rlm.acall(n=n) for n in range(50)))

    with SandboxPool(8, max_sandboxes=8) as pool:
        results = asyncio.run(main(RLM("n: int -> twice: int", interpreter_factory=pool, lm=always("SUBMIT(2 * n)"))))
    assert [result.twice for result in results] == list(range(0, 100, 2))


@pytest.mark.contract
def test_cancelled_calls_leave_the_pool_free_whether_they_ran_or_waited(provider):
    async def main(pool):
        running = asyncio.Event()

        async def begin() -> None:
            running.set()

        lm = always("while q == 'spin': q = begin() or 'on'\nwhile q == 'on': pass\nSUBMIT(q)")
        rlm = RLM("q -> a", tools=[begin], interpreter_factory=pool, lm=lm)
        holder = asyncio.create_task(rlm.acall(q="spin"))
        await running.wait()
        for call in rlm.acall(q="waits"), holder:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call, 0.1)
        return await rlm.acall(q="next"), len(lm.requests)

    with SandboxPool(0, max_sandboxes=1, timeout=60) as pool:
        result, calls = asyncio.run(main(pool))
    assert (result.a, calls) == ("next", 2)


def test_the_wait_for_a_pool_ends_at_the_time_limit():
    with SandboxPool(0, max_sandboxes=1) as pool, pool():
        result = RLM("q -> a", interpreter_factory=pool, lm=ScriptedLM([]), budget=Budget(max_seconds=0.2))(q="?")
    assert (result.stopped_by, result.trajectory) == ("max_seconds", [])


@pytest.mark.slow
def test_an_input_that_is_slow_to_load_can_be_cancelled():
    class Endless(dspy.SandboxSerializable):
        def sandbox_setup(self):
            return ""

        def to_sandbox(self):
            return b""

        def sandbox_assignment(self, var_name, data_expr):
            return "while True: pass"

        def rlm_preview(self, max_chars=500):
            return "endless"

    async def main():
        def note(event):
            if event.kind == "cell_start" and "decode" in event.text:
                loop.call_soon_threadsafe(call.cancel)

        loop, factory = asyncio.get_running_loop(), DaytonaInterpreter.factory(on_event=note)
        call = asyncio.create_task(RLM("q -> a", interpreter_factory=factory, lm=ScriptedLM([])).acall(q=Endless()))
        await asyncio.wait([call], timeout=60)
        return call.cancelled()

    assert asyncio.run(main())


@pytest.mark.parametrize(("role", "is_ask"), [("lm", False), ("sub_lm", False), ("lm", True)])
def test_cancelling_hangs_up_on_the_model(role, is_ask):
    asked, hung_up = threading.Event(), threading.Event()

    class Silent(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.set()
            self.rfile.read()
            hung_up.set()

    async def main(server):
        silent = dspy.LM("openai/x", api_base=f"http://127.0.0.1:{server.server_port}", api_key="none", cache=False)
        models = {"lm": always("llm_query('?')"), role: silent}
        call = asyncio.create_task(aask("?", __file__, **models) if is_ask else RLM("q -> a", **models).acall(q="?"))
        await asyncio.to_thread(eventually, asked.is_set)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call, 0)

    with http_server(Silent) as server:
        asyncio.run(main(server))
        eventually(hung_up.is_set)


class Finding(pydantic.BaseModel):
    note: str
    count: int = pydantic.Field(alias="howMany")

    @pydantic.field_validator("count")
    @classmethod
    def from_one(cls, count):
        return count + 1


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "app.log").write_text("fine\ndisk full\n")
    return path


def test_ask_takes_tools_a_pool_and_a_pydantic_class(provider, log):
    def count() -> int:
        return 2

    lm = ScriptedLM([step("SUBMIT({'note': files[-1] + ':1 \"disk full\"', 'howMany': count()})")] * 2)
    with SandboxPool(0, max_sandboxes=1, timeout=60, execute_timeout=77) as pool:
        for _ in range(2):
            options = {"tools": [count], "interpreter_factory": pool, "budget": Budget(max_calls=1)}
            result = ask("What?", log, output=Finding, lm=lm, **options)
    assert (type(result.answer), result.answer.note, result.answer.count) == (Finding, 'app.log:1 "disk full"', 3)
    assert [(cited.path, cited.quote_found) for cited in result.citations] == [("app.log", False)]
    assert result.to_dict()["answer"] == {"note": result.answer.note, "howMany": 3} and '"howMany": 3' in result.text
    assert "77 s" in lm.requests[0] and "Support each claim" in lm.requests[0]


def test_a_corrected_answer_keeps_its_class(log):
    class Note(pydantic.BaseModel):
        note: str

    mended = {"corrected_answer": {"note": 'app.log:2 "disk full"'}}
    lm = ScriptedLM([step("SUBMIT({'note': 'app.log:1 \"disk full\"'})"), mended])
    assert ask("What?", log, output=Note, lm=lm).answer == Note(note='app.log:2 "disk full"')


@pytest.mark.parametrize(
    "keywords",
    [
        {"output": int},
        {"tools": len},
        {"tools": [5]},
        {"interpreter_factory": dspy.LocalInterpreter},
        {"interpreter_factory": DaytonaInterpreter, "volume_name": "kept"},
        {"interpreter_factory": DaytonaInterpreter.factory(context_paths=[__file__])},
    ],
)
def test_ask_refuses_what_cannot_apply(log, keywords):
    with pytest.raises(ConfigurationError):
        ask("What?", log, lm=ScriptedLM([]), **keywords)


def test_a_resume_does_not_repeat_a_cell_in_the_sandbox_that_ran_it(provider, tmp_path):
    events = []
    lm = ScriptedLM([step("open('n', 'a').write('x')"), dspy.lm15.AuthError("No."), step("SUBMIT(open('n').read())")])
    with DaytonaInterpreter() as owner:
        rlm = RLM("q -> a", lm=lm, session=owner.session, record=True, runs_folder=tmp_path, on_event=events.append)
        with pytest.raises(dspy.LMAuthError):
            rlm(q="?")
        assert rlm.resume("last", q="?").a == "x"
    assert "variables_gone" in [event.payload.get("code") for event in events]
