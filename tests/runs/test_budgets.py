import sys
import threading
import time
import uuid
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import dspy
import pytest
from dspy import lm15

from fleet_rlm import DaytonaInterpreter
from fleet_rlm.errors import ConfigurationError, ModelError
from fleet_rlm.runs.budget import Budget, BudgetExceeded, Meter
from fleet_rlm.runs.run import Run
from fleet_rlm.runtime.ask import ask, start_ask
from fleet_rlm.testing import ScriptedLM, ScriptedServer

PRICED = "openai/gpt-4o-mini"
KEY = "a-key-of-no-known-shape"


def step(code):
    return {"plan": "p", "code": code}


def repeating(code):
    """A model that has every RLM run this at each step, until it is asked to wrap up."""
    return lambda prompt: (
        {"answer": "so far"} if "repl_history" in prompt else step(code) if "variables_info" in prompt else "word " * 50
    )


def served(server, model="openai/unpriced", **options):
    options = {"cache": False, "num_retries": 0} | options
    return dspy.LM(model, model_type="chat", api_base=server.url, api_key=KEY, **options)


def failure(status, message="no"):
    error = Exception(message)
    error.status = status
    return error


def codes(events):
    return [event.payload.get("code") for event in events]


def run_of(lm, **limits):
    return Run(Meter(Budget(**limits)), lm, lm)


SPENDERS = {
    "steps": "print('working ' * 100)",
    "loop": "for _ in range(500): llm_query('q ' * 500)",
    "batch": "llm_query_batched(['q ' * 500] * 10)",
    "threads": "from concurrent.futures import ThreadPoolExecutor as T\nlist(T(16).map(llm_query, ['q ' * 500] * 64))",
    "children": "llm_query('q'); sub_rlm_batched(['go'] * 2)",
    "sub-agents": "import dspy\nfor _ in range(500): dspy.settings.lm('q ' * 500, n=3)",
    "nested rlm": "import dspy\nif 'question' in globals(): dspy.RLM('task -> answer')(task='go')",
}


@pytest.mark.parametrize("spender", SPENDERS)
def test_calls_hold_however_they_are_made(spender):
    lm, events = ScriptedLM(repeating(SPENDERS[spender])), []
    result = ask("?", lm=lm, budget=Budget(max_calls=12), on_event=events.append)
    assert (result.answer, result.stopped_by) == ("so far", "max_calls")
    assert result.usage.calls == len(lm.requests) == 12
    [warning] = [event for event in events if event.payload.get("code") == "stopped"]
    assert "max_calls=12" in warning.text and events[-1].payload["usage"] == result.usage.to_dict()


def test_outside_an_rlm_a_batch_that_cannot_be_finished_is_not_begun():
    sub_lm = ScriptedLM(lambda prompt: "paid for")
    with DaytonaInterpreter(sub_lm=sub_lm, max_llm_calls=3) as interp:
        assert "needs 3 calls, and 2 of 3" in interp.run_cell("llm_query('q'); llm_query_batched(['q'] * 3)").error
        assert len(sub_lm.requests) == 1
        assert interp.execute("llm_query_batched(['q'] * 2)") == "['paid for', 'paid for']"


@pytest.mark.parametrize("spender", ["steps", "batch", "threads", "children"])
@pytest.mark.parametrize(("limit", "amount"), [("max_tokens", 9000), ("max_cost", 0.002)])
def test_tokens_and_cost_hold(spender, limit, amount):
    with ScriptedServer(repeating(SPENDERS[spender])) as server:
        result = ask("?", lm=served(server, PRICED), budget=Budget(**{limit: amount}))
    assert (result.answer, result.stopped_by) == ("so far", limit)
    assert result.usage.input_tokens >= sum(len(prompt.split()) for prompt in server.requests)
    assert amount / 2 < (result.usage.total_tokens if limit == "max_tokens" else result.usage.cost) <= amount


@pytest.mark.parametrize(("limit", "amount"), [("max_tokens", 5000), ("max_cost", 0.003)])
@pytest.mark.parametrize("max_tokens", [None, 3000])
def test_long_replies_in_parallel_overshoot_by_less_than_one_call(limit, amount, max_tokens):
    def ask_once(_):
        with suppress(BudgetExceeded):
            run.delegate("q")

    with ScriptedServer(lambda prompt: time.sleep(0.05) or "word" + " word" * 2999) as server:
        run = run_of(served(server, PRICED, max_tokens=max_tokens), **{limit: amount})
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(ask_once, range(16)))
    spent = run.meter.usage.total_tokens if limit == "max_tokens" else run.meter.usage.cost
    assert spent - spent / len(server.requests) < amount


def test_calls_overlap_while_the_limit_is_far():
    together = threading.Barrier(8, timeout=30)
    run = run_of(ScriptedLM(lambda prompt: str(together.wait())), max_tokens=100_000)
    with ThreadPoolExecutor(8) as threads:
        assert len(list(threads.map(run.delegate, "q" * 8))) == 8


def test_a_prompt_that_cannot_fit_is_not_sent_and_the_result_says_so():
    lm = ScriptedLM.cells("try: llm_query('字' * 40_000)\nexcept Exception as error: SUBMIT(str(error))")
    result = ask("?", lm=lm, budget=Budget(max_tokens=12_000))
    assert "Token limit" in result.answer and result.stopped_by == "max_tokens" and len(lm.requests) == 1


@pytest.mark.parametrize(
    ("calls", "output", "answer"),
    [(0, None, "There is no answer yet."), (1, None, "The last step printed:\nworking"), (1, "count: int", "null")],
)
def test_with_no_call_left_no_answer_is_made_up(calls, output, answer):
    lm = ScriptedLM(repeating("print('working')"))
    result = ask("?", lm=lm, output=output, budget=Budget(max_calls=calls))
    assert result.text.strip().endswith(answer) and result.stopped_by == "max_calls" and len(lm.requests) == calls


@pytest.mark.slow
def test_time_stops_the_cell_and_its_children_and_keeps_what_was_printed():
    lm = ScriptedLM(
        repeating("print('found', 6 * 7)\nimport time\nsub_rlm('go') if 'files' in dir() else time.sleep(600)")
    )
    result = ask("?", lm=lm, budget=Budget(max_seconds=5))
    assert (result.answer, result.stopped_by) == ("so far", "max_seconds")
    assert "found 42" in lm.requests[-1]


def test_time_gives_up_on_a_model_that_hangs():
    release = threading.Event()
    run = run_of(ScriptedLM(lambda prompt: str(release.wait(600))), max_seconds=0.5)
    with pytest.raises(BudgetExceeded, match="Time limit"):
        run.planner("q")
    assert run.meter.usage.calls == 1
    release.set()


def test_the_step_limit_wraps_up():
    result = ask("?", lm=ScriptedLM(repeating("1")), max_iters=2)
    assert (result.answer, result.stopped_by, len(result.trajectory)) == ("so far", "max_iters", 2)


def test_delegations_and_depth_are_counted_over_the_whole_run():
    child = ScriptedLM(lambda prompt: step("try: sub_rlm('go')\nexcept Exception as e: SUBMIT(str(e))\nSUBMIT('ok')"))
    lm = ScriptedLM.cells(
        "a = sub_rlm('go')\ntry: sub_rlm_batched(['go'] * 2)\nexcept Exception as e: SUBMIT(f'{a} {e}')"
    )
    assert "ok RuntimeError: This needs 2 child RLMs, and 1 of 3" in (
        ask("?", lm=lm, sub_lm=child, budget=Budget(max_delegations=3)).answer
    )
    lm = ScriptedLM.cells("SUBMIT(sub_rlm('go'))")
    assert "depth limit is 1" in ask("?", lm=lm, sub_lm=child, budget=Budget(max_depth=1)).answer


def test_a_failing_delegate_falls_back_to_the_planner_and_is_counted():
    lm, events = ScriptedLM([step("SUBMIT(sub_rlm('go') + llm_query('q'))"), step("SUBMIT('a')"), "b"]), []
    with ScriptedServer(lambda prompt: failure(500)) as server:
        result = ask("?", lm=lm, sub_lm=served(server), on_event=events.append)
    assert (result.answer, result.usage.calls, codes(events).count("delegate_fallback")) == ("ab", 5, 2)
    assert events[-1].payload["fallbacks"] == 2


def test_the_planner_takes_over_with_its_own_settings():
    planner = ScriptedLM([{"answer": "a"}]).copy(max_tokens=16000)
    with ScriptedServer([failure(500)]) as server:
        run = Run(Meter(Budget()), planner, served(server, temperature=0.2, max_tokens=50))
        assert dspy.Predict("question -> answer")(question="?", lm=run.delegate).answer == "a"
    config = planner.history[-1]["request"].config
    assert (config.max_tokens, config.temperature) == (16000, None)


def test_a_vendor_that_needs_litellm_says_so(clean_environment, monkeypatch):
    monkeypatch.setitem(sys.modules, "litellm", None)
    monkeypatch.setenv("DSPY_LM_MODEL", "opneai/gpt-5-mini")
    with pytest.raises(ConfigurationError, match=r"opneai/gpt-5-mini.*dspy\[litellm\]"):
        ask("?")


def test_an_unknown_price_is_not_zero_and_ends_a_cost_budget():
    lm, events = ScriptedLM(repeating("print('working')")), []
    result = ask("?", lm=lm, budget=Budget(max_cost=5), on_event=events.append)
    assert (result.usage.cost, result.stopped_by, len(lm.requests)) == (None, "max_cost", 1)
    assert any("price is not known" in event.text for event in events)


def test_a_cache_hit_is_a_call_that_costs_nothing(monkeypatch):
    monkeypatch.setattr(dspy, "cache", dspy.clients.Cache(False, True, None))
    with ScriptedServer(["one two"]) as server:
        run, prompt = run_of(served(server, PRICED, cache=True)), uuid.uuid4().hex
        run.delegate(prompt)
        paid = run.meter.usage
        assert run.delegate(prompt) == ["one two"]
    assert paid.cost > 0 and run.meter.usage == replace(paid, calls=2)


class Silent:
    def complete(self, request):
        message = lm15.Message.assistant([lm15.TextPart("x" * 400)])
        return lm15.Response(id=None, model="m", message=message, finish_reason="stop", usage=lm15.Usage())


@pytest.mark.parametrize("lm", [dspy.BaseLM("m", cache=False, engine=Silent()), lambda prompt: ["x" * 400]])
def test_usage_that_is_not_reported_is_estimated(lm):
    run = run_of(lm, max_tokens=1000)
    with pytest.raises(BudgetExceeded):
        for _ in range(10):
            run.delegate("q" * 400)
    assert run.meter.usage.calls == 4 and run.meter.usage.total_tokens == pytest.approx(800, abs=10)


def test_a_rate_limit_is_retried_and_shown():
    events = []
    with ScriptedServer([failure(429), step("SUBMIT('ok')")]) as server:
        result = ask("?", lm=served(server, num_retries=1), on_event=events.append)
    assert (result.answer, result.usage.calls, codes(events).count("model_retry")) == ("ok", 1, 1)


@pytest.mark.slow
def test_a_cancel_ends_the_retries():
    with ScriptedServer(lambda prompt: failure(429)) as server:
        running = start_ask("?", lm=served(server, num_retries=50))
        with pytest.raises(CancelledError):
            running.result(lambda event: event.payload.get("code") == "model_retry" and running.cancel())
        sent = len(server.requests)
        time.sleep(1.3)
        assert len(server.requests) == sent


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (failure(401, f"Incorrect API key: {KEY}"), "DSPY_LLM_API_KEY"),
        (failure(429), "rate limit"),
        (failure(400, "This model's maximum context length is 8 tokens"), "context window"),
        (failure(400, "the request exceeds the available context size"), "context window"),
        ("I am a teapot", "It began: 'I am a teapot'"),
    ],
)
def test_a_model_that_fails_from_the_start_is_explained(error, advice):
    events = []
    with ScriptedServer(lambda prompt: error) as server, pytest.raises(ModelError, match=advice) as caught:
        ask("?", lm=served(server), on_event=events.append)
    assert (events[-1].kind, events[-1].text) == ("error", str(caught.value))
    assert KEY not in f"{events} {caught.value} {caught.value.__cause__} {caught.value.__cause__.__cause__}"
    assert len(server.requests) == (6 if isinstance(error, str) else 1)


def test_a_quoted_key_does_not_reach_the_sandbox():
    code = "try: llm_query('q')\nexcept Exception as error: SUBMIT(str(error)[::-1])"
    with ScriptedServer([step(code), failure(401, f"Incorrect API key: {KEY}")]) as server:
        assert "Incorrect API key: [redacted]" in ask("?", lm=served(server)).answer[::-1]


def test_unreadable_replies_are_asked_again_and_then_wrapped_up():
    lm = ScriptedLM(["?", "?", step("print('working')"), *["?"] * 6, {"answer": "so far"}])
    result = ask("?", lm=lm)
    assert (result.answer, result.stopped_by) == ("so far", "unreadable_reply")
    assert "could not be read" in lm.requests[2]


def test_a_context_window_that_stays_full_wraps_up_with_shorter_outputs():
    script = repeating("print('x' * 9000)")
    full = failure(400, "This model's maximum context length is 8 tokens")
    with ScriptedServer(lambda prompt: full if "<repl_output>" in prompt else script(prompt)) as server:
        result = ask("?", lm=served(server))
    assert (result.answer, result.stopped_by, len(result.trajectory)) == ("so far", "context_window", 1)
    assert server.requests[-1].count("x") < 1000


def test_text_that_is_not_valid_unicode_does_not_end_the_run():
    lm = ScriptedLM.cells(
        "name = b'caf\\xe9'.decode(errors='surrogateescape')\nprint(name)",
        "raise ValueError(name)",
        "SUBMIT(sub_rlm(name, name))",
        "SUBMIT(context)",
    )
    assert ask("caf\udce9?", lm=lm).answer.startswith("caf")


@pytest.mark.parametrize(
    "limits", [{"max_calls": -1}, {"max_tokens": 0}, {"max_cost": float("nan")}, {"max_seconds": 0}, {"calls": 1}]
)
def test_a_bad_budget_is_refused(limits):
    with pytest.raises(ConfigurationError, match=next(iter(limits))):
        Budget(**limits)
