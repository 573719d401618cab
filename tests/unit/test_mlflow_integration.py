"""Real runs, read back from a real MLflow store."""

import json
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor

import alembic.op
import dspy
import pytest

from fleet_rlm import DaytonaInterpreter, ModelError, ask, start_ask
from fleet_rlm.config import load_settings
from fleet_rlm.observability.extras import load_mlflow
from fleet_rlm.observability.mlflow_autolog import autolog
from fleet_rlm.observability.mlflow_feedback import feedback_rows, find_trace, log_feedback
from fleet_rlm.observability.mlflow_store import experiment, trace_id
from fleet_rlm.observability.mlflow_tracing import flush
from fleet_rlm.runtime.modules.running import start_module
from fleet_rlm.testing.scripted import ScriptedLM, say, use_tool

pytestmark = pytest.mark.usefixtures("traced")

KEY = "sk-" + "A1b2" * 8


def branches(trace, failed=False):
    """The names from the root to each span. It checks that each lies within its parent's time."""
    spans = {span.span_id: span for span in trace.data.spans}

    def branch(span):
        if not span.parent_id:
            return span.name
        parent = spans[span.parent_id]
        assert parent.start_time_ns <= span.start_time_ns <= span.end_time_ns <= parent.end_time_ns
        return f"{branch(parent)}/{span.name}"

    return sorted(branch(span) for span in spans.values() if not failed or span.status.status_code == "ERROR")


def stored():
    flush()
    with experiment() as store:
        return store.traces.search_traces(locations=[store.id])


def delegate(prompt):
    return "leaf" if len(prompt) < 20 else {"plan": "p", "code": "SUBMIT(answer=llm_query('deep'))"}


def test_an_ask_is_one_nested_trace_whose_tokens_add_up():
    lm = ScriptedLM.cells("print(llm_query_batched(['a', 'b']), sub_rlm('x'))", "1 / 0", "SUBMIT(answer='42')")
    result = ask("How many?", lm=lm, sub_lm=ScriptedLM(delegate))

    (trace,) = stored()
    assert trace.info.trace_id == trace_id(result.run_id) == find_trace(result.run_id).info.trace_id
    assert (trace.info.state, trace.info.request_preview, trace.info.response_preview) == ("OK", "How many?", "42")
    assert [branch for branch in branches(trace) if branch.endswith("scripted")] == [
        "ask/RLM/step 1/cell/child RLM/step 1/cell/llm_query/scripted",
        "ask/RLM/step 1/cell/child RLM/step 1/scripted",
        "ask/RLM/step 1/cell/llm_query_batched/scripted",
        "ask/RLM/step 1/cell/llm_query_batched/scripted",
        "ask/RLM/step 1/scripted",
        "ask/RLM/step 2/scripted",
        "ask/RLM/step 3/scripted",
    ]
    assert branches(trace, failed=True) == ["ask/RLM/step 2", "ask/RLM/step 2/cell"]
    assert trace.search_spans(name="cell")[0].outputs == {"printed": "['leaf', 'leaf'] leaf\n"}
    counts = [span.get_attribute("mlflow.chat.tokenUsage") for span in trace.search_spans(name="scripted")]
    for name in "input_tokens", "output_tokens", "total_tokens":
        assert sum(count[name] for count in counts) == trace.info.token_usage[name] == getattr(result.usage, name) > 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_forked_just_after_a_run_saves_its_own_trace():
    def answer(question):
        ask(question, lm=ScriptedLM.cells("SUBMIT(answer='42')"))

    answer("parent")
    child = multiprocessing.get_context("fork").Process(target=answer, args=["child"], daemon=True)
    child.start()
    child.join(60)
    assert sorted(trace.info.request_preview for trace in stored()) == ["child", "parent"]


def test_turns_at_once_have_their_own_traces(make_agent):
    together = threading.Barrier(3)

    def meet(name: str) -> str:
        """Wait for the others."""
        together.wait(60)
        return name

    agents = {name: make_agent(use_tool("meet", name=name), say(name), extra_tools=[meet]) for name in "abc"}
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda name: agents[name].chat_turn(name, on_event=id), agents))

    traces = stored()
    assert sorted(trace.info.request_preview for trace in traces) == list("abc")
    for trace in traces:
        assert branches(trace) == [
            "chat",
            *("chat/step 1", "chat/step 1/meet", "chat/step 1/scripted"),
            *("chat/step 2", "chat/step 2/scripted"),
        ]
        assert trace.search_spans(name="meet")[0].outputs == {"result": trace.info.request_preview}


def test_a_first_use_that_is_stopped_leaves_the_store_usable(tmp_path, mocker):
    settings = load_settings(home=tmp_path).model_copy(update={"mlflow_tracking_uri": None})
    create_table = alembic.op.create_table

    def stop_in_mid_migration(name, *columns, **options):
        create_table(name, *columns, **options)
        if name == "datasets":
            raise KeyboardInterrupt

    mocker.patch("alembic.op.create_table", stop_in_mid_migration)
    with pytest.raises(KeyboardInterrupt), experiment(settings):
        pass
    mocker.stopall()
    with experiment(settings) as store:
        assert not store.traces.search_traces(locations=[store.id])


def test_commands_and_modules_are_traced(make_agent):
    def hello() -> str:
        """Greet."""
        return "hi"

    make_agent(extra_tools=[hello]).execute_command("hello")
    with pytest.raises(ModelError):
        start_module("clarification_questions", lm=ScriptedLM(lambda _: dspy.LMError("no")), request="Do it").result()
    assert sorted(map(branches, stored())) == [["module", "module/scripted"], ["tool", "tool/hello"]]


def test_a_failed_model_fails_the_trace(make_agent):
    running = make_agent(lambda _: dspy.LMError(f"refused {KEY}")).start_turn("Hello")
    with pytest.raises(ModelError):
        running.result()
    trace = find_trace(running.id)
    assert trace.info.state == "ERROR"
    assert branches(trace, failed=True) == ["chat", "chat/scripted"]
    assert "refused [redacted]" in trace.search_spans(name="scripted")[0].status.description


def test_a_cancelled_run_keeps_the_call_that_was_in_flight():
    asked, release = threading.Event(), threading.Event()
    running = start_ask("Hello", lm=ScriptedLM(lambda _: (asked.set(), release.wait(60), "late")[-1]))
    assert asked.wait(60)
    running.cancel()
    with pytest.raises(CancelledError):
        running.result()
    trace = find_trace(running.id)
    release.set()
    assert (trace.info.state, branches(trace, failed=True)) == ("ERROR", ["ask", "ask/RLM", "ask/RLM/scripted"])


def test_values_are_redacted_and_a_huge_one_is_not_copied(make_agent):
    def length(text: str) -> str:
        """Give it back."""
        return text

    agent, text = make_agent(extra_tools=[length]), f"{KEY} \udcff\0" + "x" * 100_000_000
    stored()  # MLflow is loaded outside the measurement.
    tracemalloc.start()
    try:
        (running := agent.start_command("length", {"text": text})).result()
        flush()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    saved = json.dumps(find_trace(running.id).to_dict())
    assert peak < 50_000_000
    assert len(saved) < 2_000_000
    assert KEY not in saved
    assert "[redacted]" in saved


@pytest.fixture
def autologged(mlflow_uri, monkeypatch):
    """The program's own use of MLflow, which is global, and undone afterwards."""
    mlflow = load_mlflow()
    before = {name: dspy.settings[name] for name in ("callbacks", "track_usage")}
    with experiment() as store:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", store.id)
    autolog()
    autolog()
    yield mlflow
    mlflow.flush_trace_async_logging(terminate=True)
    autolog(disable=True)
    assert dspy.settings.callbacks == before["callbacks"]
    dspy.configure(**before)
    mlflow.tracing.reset()


def test_autolog_gives_a_plain_rlm_its_interpreter_spans(autologged):
    def double(number: int) -> int:
        """Twice as much."""
        return 2 * number

    lm = ScriptedLM.cells(f"print(double(2), llm_query('a'), sub_rlm('x'), {KEY!r})", "1 / 0", "SUBMIT(answer='4')")
    factory = DaytonaInterpreter.factory(sub_lm=(sub_lm := ScriptedLM(delegate)))
    with dspy.context(lm=lm):
        dspy.RLM("question -> answer", tools=[double], sub_lm=sub_lm, interpreter_factory=factory)(question="?")
    autologged.flush_trace_async_logging()

    (trace,) = stored()
    found = branches(trace)
    assert [branch for branch in found if "double" in branch] == ["RLM.forward/cell/Tool.double"]
    assert [branch for branch in found if "llm_query/" in branch] == [
        "RLM.forward/cell/ObservedRLM.forward/cell/llm_query/ScriptedLM.__call__",
        "RLM.forward/cell/llm_query/ScriptedLM.__call__",
    ]
    assert branches(trace, failed=True) == ["RLM.forward/cell"]
    outputs = [span.outputs for span in trace.search_spans(name="cell")]
    assert {"answer": "4"} in outputs
    assert any("4 leaf leaf [redacted]" in str(output) for output in outputs)


def test_autolog_does_not_double_a_run(autologged):
    ask("Hello", lm=ScriptedLM.cells("SUBMIT(answer='hi')"))
    autologged.flush_trace_async_logging()
    assert [len(trace.data.spans) for trace in stored()] == [5]


def test_feedback_makes_evaluation_rows(make_agent, tmp_path, monkeypatch, repo):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.log").write_text("one")
    asked = ask("Which?", "a.log", repo_url=repo.name, repo_ref="v1", lm=ScriptedLM.cells("SUBMIT(answer='one')"))
    agent = make_agent(*map(say, "abc"))
    corrected, bad, _ = turns(agent, "x", "y", "z")
    log_feedback(asked.run_id, True)
    log_feedback(corrected, False, expected="right")
    log_feedback(bad, True, expected="withdrawn")
    log_feedback(bad, False)

    assert log_feedback("20260101-000000-00000000", True) is find_trace("none") is None
    chat, first = feedback_rows()
    assert (chat["run_id"], chat["question"], chat["expected"]) == (corrected, "x", "right")
    assert first == {
        "run_id": asked.run_id,
        "question": "Which?",
        "paths": [str(tmp_path / "a.log")],
        "repo_url": str(repo),
        "repo_ref": "v1",
        "output": None,
        "expected": "one",
    }


def turns(agent, *messages):
    for message in messages:
        (running := agent.start_turn(message)).result()
        yield running.id


def test_only_its_owner_gives_feedback_on_a_turn(chat_server, monkeypatch, closed_url):
    server = chat_server(say("Hi"))
    (ann := server.chat()).turn()
    body = {"run_id": ann.turn_id, "good": False, "comment": f"Not {KEY}", "expected": "Hello"}

    def post(chat, **changes):
        return chat.http.post("/traces/feedback", json=body | changes)

    assert post(ann, good=True).json() == post(ann).json() == {"trace_id": trace_id(ann.turn_id)}
    for other in server.chat(user="bob"), server.chat(tenant="other"):
        assert post(other, good=True).json() == post(ann, run_id="missing").json()
        assert post(other, good=True).status_code == 404
    for bad in {"good": "yes"}, {"run_id": "a'\0"}, {"comment": "x" * 20_001}, {"user": "bob"}:
        assert post(ann, **bad).status_code == 422
    notes = {(a.name, a.value, a.rationale, a.source.source_id) for a in find_trace(ann.turn_id).info.assessments}
    assert notes == {
        ("user_feedback", False, "Not [redacted]", "acme/ann"),
        ("expected_response", "Hello", None, "acme/ann"),
    }
    assert ann.http.get("/traces/status").json() == {"enabled": True}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", closed_url)
    assert (post(ann).status_code, post(ann).json()["code"]) == (503, "mlflow_unavailable")
    monkeypatch.setenv("MLFLOW_ENABLED", "0")
    assert (post(ann).json()["code"], ann.http.get("/traces/status").json()) == ("mlflow_off", {"enabled": False})
