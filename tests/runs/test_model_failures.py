"""Hosted models' failures, in the vendors' own shapes, through the real `dspy.LM`."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import dspy
import pytest
from support import http_server, step

from fleet_rlm import ModelError, ask, run_module
from fleet_rlm.runs import vendors
from fleet_rlm.runs.budget import Budget, Meter
from fleet_rlm.runs.run import Run
from fleet_rlm.testing import ScriptedLM, ScriptedServer, cut_off, rate_limit, refuse, say, use_tool

MODELS = {
    "chat": "openai/gpt-4.1",
    "responses": "openai/gpt-4.1",
    "anthropic": "anthropic/claude-opus-5-5",
    "gemini": "gemini/gemini-2.5-flash",
}
LIBRARY_TALK = re.compile(r"lm15|Timeouts|RouterConfig|To fix|dspy\.LM")
every_api = pytest.mark.parametrize("api", MODELS)


@contextmanager
def hosted(api, replies, **options):
    with ScriptedServer(replies, api=api) as server:
        model_type = "responses" if api == "responses" else "chat"
        options = {"cache": False, "num_retries": 1} | options
        yield server, dspy.LM(MODELS[api], model_type, api_base=server.url, api_key="k", **options)


def codes(events):
    return [event.payload.get("code") for event in events]


@pytest.fixture
def memory_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(dspy, "cache", type(dspy.cache)(False, True, str(tmp_path)))


@pytest.mark.parametrize("bad", ["", "I am a teapot", refuse("No."), cut_off("<plan>")], ids=repr)
@pytest.mark.parametrize("asker", ["ask", "chat", "module"])
def test_a_failure_in_the_users_cache_is_asked_for_afresh(memory_cache, make_agent, asker, bad):
    questions = {"questions": ["ok"], "can_proceed": True, "assumptions": []}
    good = {"ask": step("SUBMIT('ok')"), "chat": say("ok"), "module": questions}
    reply = [bad]

    def question(lm):
        if asker == "module":
            return run_module("clarification_questions", request="Fix it", lm=lm).outputs["questions"][0]
        return ask("?", lm=lm).answer if asker == "ask" else make_agent(lm=lm).chat_turn("?").reply

    with hosted("chat", lambda prompt: reply[0], cache=True) as (_, lm), dspy.context(adapter=dspy.XMLAdapter()):
        with pytest.raises(ModelError):
            question(lm)
        reply[0] = good[asker]
        assert question(lm) == "ok"


def test_a_cached_failure_is_asked_for_afresh_also_with_no_usage(memory_cache):
    replies = ["?"]

    class Engine:
        def complete(self, request):
            return dspy.lm15.Response(None, "m", dspy.lm15.Message.assistant(replies[-1]), "stop", dspy.lm15.Usage())

    lm = dspy.BaseLM("m", cache=True, engine=Engine())
    with pytest.raises(ModelError):
        ask("?", lm=lm)
    replies.append("<plan>Go.</plan><code>SUBMIT('ok')</code>")
    assert ask("?", lm=lm).answer == "ok"


def test_a_cached_reply_is_marked(memory_cache):
    first, second = [], []
    with hosted("chat", [step("SUBMIT('ok')")], cache=True) as (_, lm):
        answers = [ask("?", lm=lm, on_event=events.append).answer for events in (first, second)]
    assert (answers, codes(first).count("model_cached"), codes(second).count("model_cached")) == (["ok", "ok"], 0, 1)


@every_api
@pytest.mark.parametrize("streams", [False, True])
def test_a_tool_call_that_was_cut_off_is_not_run(make_agent, api, streams):
    written = []

    def write(name: str = "", text: str = "") -> None:
        written.append(text)

    with hosted(api, [cut_off(use_tool("write", name="a", text="a long text " * 9)), say("Done.")]) as (_, lm):
        agent = make_agent(lm=lm, extra_tools=[write])
        reply = list(agent.iter_chat_turn_stream("Go"))[-1].text if streams else agent.chat_turn("Go").reply
    assert (reply, written) == ("Done.", [])


def test_a_cell_that_was_cut_off_is_not_run():
    half = cut_off('{"plan": "Go on.", "code": "SUBMIT(\'half\')\\n' + "# and the rest\\n" * 20 + '"}')
    with hosted("chat", [half, step("SUBMIT('whole')")]) as (_, lm), dspy.context(adapter=dspy.JSONAdapter()):
        assert ask("?", lm=lm).answer == "whole"


@pytest.mark.parametrize("reply", [step("x = 1"), say("It is 6."), "It is"])
@pytest.mark.parametrize("asker", ["ask", "chat"])
def test_replies_that_are_all_cut_off_name_the_setting(make_agent, asker, reply):
    with hosted("anthropic", lambda _: cut_off(reply)) as (server, lm), pytest.raises(ModelError) as caught:
        ask("?", lm=lm) if asker == "ask" else make_agent(lm=lm).chat_turn("?")
    assert len(server.requests) == 3 and "Write less at a time" in server.requests[1]
    assert "cut off" in str(caught.value) and "DSPY_LM_MAX_TOKENS" in str(caught.value)


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(Run, "sleep", lambda run, seconds, role: waits.append(seconds))
    return waits


@every_api
@pytest.mark.parametrize("streams", [False, True])
def test_a_token_rate_limit_is_waited_out_as_the_vendor_says(make_agent, waits, api, streams):
    with hosted(api, [rate_limit(75), say("Done.")]) as (_, lm):
        agent = make_agent(lm=lm)
        reply = list(agent.iter_chat_turn_stream("Go"))[-1].text if streams else agent.chat_turn("Go").reply
    assert (reply, waits) == ("Done.", [75])


@pytest.mark.parametrize("streams", [False, True])
def test_geminis_delay_is_found_when_only_the_details_have_it(waits, streams):
    delay = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "7s"}
    error = {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "Token quota exceeded.", "details": [delay]}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(429)
            self.end_headers()
            self.wfile.write(json.dumps({"error": error}).encode())

    with http_server(Handler) as server:
        base = f"http://127.0.0.1:{server.server_port}/v1beta"
        lm = dspy.LM(MODELS["gemini"], api_base=base, api_key="k", cache=False, num_retries=1)
        planner = Run(Meter(Budget()), lm, lm).planner
        with pytest.raises(dspy.LMRateLimitError):
            (planner.streaming(print) if streams else planner)("?")
    assert waits == [7]


@pytest.mark.parametrize(("said", "seconds"), [("1m23.5s", 83.5), ("250ms", 0.25), ("7h12m3s", 25923)])
def test_a_wait_is_read_from_the_message(said, seconds):
    assert vendors.seconds_to_wait(dspy.LMRateLimitError(f"Please try again in {said}.")) == seconds


def test_azures_content_filter_is_a_refusal():
    error = dspy.LMInvalidRequestError("Filtered.", provider_code="content_filter", status=400)
    assert vendors.as_reported(error) == (vendors.Refusal, "Filtered.")


def test_a_quota_that_is_used_up_for_hours_fails_at_once(waits):
    with hosted("anthropic", [rate_limit(7200)]) as (_, lm), pytest.raises(ModelError, match="rate limit") as caught:
        ask("?", lm=lm)
    assert not waits and not LIBRARY_TALK.search(str(caught.value))


def unmarked(value):
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("asker", ["ask", "chat"])
def test_each_step_is_marked_for_anthropics_cache_and_starts_with_the_last(make_agent, asker):
    cells = [step("print(1)"), step("print(2)"), step("SUBMIT('ok')")]
    calls = [use_tool("run_python", code="1"), use_tool("run_python", code="2"), say("ok")]
    with hosted("anthropic", cells if asker == "ask" else calls) as (server, lm):
        ask("?", lm=lm) if asker == "ask" else make_agent(lm=lm).chat_turn("?")
    bodies = [request.body for request in server.received]
    assert len(bodies) == 3
    assert all("cache_control" in body["messages"][-1]["content"][-1] for body in bodies)
    for earlier, later in zip(unmarked(bodies), unmarked(bodies[1:]), strict=False):
        assert later | {"messages": later["messages"][: len(earlier["messages"])]} == earlier


def test_a_one_off_query_is_not_marked():
    with hosted("anthropic", [step("SUBMIT(llm_query('q'))"), "ok"]) as (server, lm):
        assert ask("?", lm=lm).answer == "ok"
    assert "cache_control" not in str(server.received[1].body)


@every_api
def test_the_wrap_up_forces_no_tool(make_agent, api):
    with hosted(api, [use_tool("run_python", code="1"), say("So far, 1.")]) as (server, lm):
        result = make_agent(lm=lm, max_iters=1).chat_turn("Go")
    assert (result.reply, result.stopped_by, len(server.received)) == ("So far, 1.", "max_iters", 2)


def test_a_silent_model_is_shown_as_awaited_and_tried_twice(monkeypatch, waits):
    monkeypatch.setattr("fleet_rlm.runs.base.NOTICE_SECONDS", 0.05)
    released, events = threading.Event(), []
    with hosted("chat", lambda _: released.wait(60) and "", timeout=0.4, num_retries=3) as (server, lm):
        with pytest.raises(ModelError, match=r"DSPY_LM_TIMEOUT.*Nothing came for 0\.4 s"):
            ask("?", lm=lm, on_event=events.append)
        released.set()
    assert len(server.received) == 2
    assert "Waiting for openai/gpt-4.1" in events[codes(events).index("model_waiting")].text
    assert not any(LIBRARY_TALK.search(event.text) for event in events)


@every_api
@pytest.mark.parametrize("streams", [False, True])
def test_a_refusal_gives_the_vendors_reason(make_agent, api, streams):
    with hosted(api, lambda _: refuse("That is not allowed.")) as (_, lm), pytest.raises(ModelError) as caught:
        make_agent(lm=lm).start_turn("Go").result() if streams else ask("?", lm=lm)
    assert "refused" in str(caught.value) and "That is not allowed." in str(caught.value)


def test_a_refusal_after_some_work_keeps_that_work():
    events = []
    with hosted("anthropic", [step("print(1)"), refuse("Not that."), {"answer": "So far, 1."}]) as (_, lm):
        result = ask("?", lm=lm, on_event=events.append)
    assert "Not that." in events[codes(events).index("stopped")].text
    assert (result.answer, result.stopped_by) == ("So far, 1.", "refusal")


@pytest.mark.parametrize("status", [400, 401, 403, 404, 429, 500])
@every_api
def test_no_message_passes_on_a_librarys_advice(api, status):
    error = Exception("The vendor's words.")
    error.status = status
    with hosted(api, [error], num_retries=0) as (_, lm), pytest.raises(ModelError, match="vendor's words") as caught:
        ask("?", lm=lm)
    assert not LIBRARY_TALK.search(str(caught.value))


@pytest.mark.parametrize(
    "reply",
    [
        "<plan>Go.</plan>\n<code>\nSUBMIT('ok')\n</code>\n<note>Done.</note>",
        "<reasoning>Go.</reasoning><code>SUBMIT('ok')</code>",
        "<plan>\n\n</plan>\n<code>\nSUBMIT('ok')\n</code>",
        "<plan>Go.</plan>\n<step>\n<code>\nSUBMIT('ok')\n</code>\n</step>",
        "<plan>\nNot this:\n<code>SUBMIT('no')</code>\n</plan>\n<x/>\n<code>\nSUBMIT('ok')\n</code>",
        "<think>\n<code>SUBMIT('no')</code>\n</think>\n<x/>\n<code>\nSUBMIT('ok')\n</code>",
        "<x/>\n<code>\nhtml = '''<code>ok</code>\n'''\nSUBMIT(html[6:8])\n</code>",
        "Or\n<code>SUBMIT('no')</code>\n</think>\n<plan>Go.</plan>\n<code>\nSUBMIT('ok')\n</code>",
        "<plan>Not <b>this</b>:\n<code>SUBMIT('no')</code>\n</plan> So\n<code>\nSUBMIT('ok')</code> Done.",
        "<code>\nSUBMIT('ok')\n</code>\n<output>made up</output>\n<code>\nSUBMIT('no')\n</code>",
    ],
)
def test_good_code_beside_an_unexpected_tag_is_run(reply):
    assert ask("?", lm=ScriptedLM([reply])).answer == "ok"
