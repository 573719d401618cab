"""The real PostHog client, sending to a collector on loopback."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

from fleet_rlm import ModelError, ask
from fleet_rlm.observability.posthog_callback import PostHogCallback
from fleet_rlm.testing.scripted import ScriptedLM, ScriptedServer, say


def test_each_model_call_of_a_run_is_one_event(collector):
    lm = ScriptedLM.cells("SUBMIT(answer=str(llm_query_batched(['a', 'b c'])))")
    result = ask("Hello", lm=lm, sub_lm=ScriptedLM(lambda prompt: prompt))

    events = collector.flushed()
    assert [event["event"] for event in collector.events] == ["$ai_generation"] * 3
    assert {(e["$ai_trace_id"], e["$ai_model"], e["$ai_is_error"]) for e in events} == {
        (result.run_id, "scripted", False)
    }
    assert sum(event["$ai_input_tokens"] for event in events) == result.usage.input_tokens
    assert sum(event["$ai_output_tokens"] for event in events) == result.usage.output_tokens
    assert {key for _, key in collector.requests} == {f"Bearer {collector.key}"}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_sends_its_events_before_it_ends(collector):
    worker = multiprocessing.get_context("fork").Process(target=lambda: ask("?", lm=ScriptedLM.cells("SUBMIT('a')")))
    worker.start()
    worker.join()
    assert [event["event"] for event in collector.events] == ["$ai_generation"]


def test_a_streamed_call_names_its_provider_and_is_not_doubled_by_the_programs_callback(collector, make_agent):
    with ScriptedServer([say("Hi")]) as server, dspy.context(callbacks=[PostHogCallback()]):
        lm = dspy.LM("openai/small", model_type="chat", api_base=server.url, api_key="k", cache=False)
        result = make_agent(lm=lm).chat_turn("Hello", on_event=id)
    (event,) = collector.flushed()
    assert (event["$ai_provider"], event["$ai_model"]) == ("openai", "small")
    assert event["$ai_output_tokens"] == result.usage.output_tokens
    assert event["$ai_latency"] > 0


def test_a_failed_call_is_an_error_without_its_message(collector, make_agent):
    with pytest.raises(ModelError):
        make_agent(lambda _: dspy.LMError("You said: private")).chat_turn("Hello")
    (event,) = collector.flushed()
    assert (event["$ai_is_error"], event["$ai_error"]) == (True, "LMError")


def test_calls_at_once_in_a_plain_program_keep_their_own_counts(collector):
    lm = ScriptedLM(lambda prompt: prompt)
    lm.callbacks = [PostHogCallback()]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lm, [" word" * count for count in range(1, 33)]))
    assert sorted(event["$ai_input_tokens"] for event in collector.flushed()) == list(range(1, 33))


def test_a_model_that_wraps_another_counts_once(collector):
    inner = ScriptedLM(["Hi"])
    with dspy.context(callbacks=[PostHogCallback()]):
        assert ScriptedLM(lambda prompt: inner(prompt)[0])("Hello") == ["Hi"]
    assert len(collector.flushed()) == 1


def test_a_collector_that_is_down_costs_one_warning(collector, make_agent, monkeypatch, closed_url, caplog):
    monkeypatch.setenv("POSTHOG_HOST", closed_url)
    assert make_agent(say("Hi")).chat_turn("Hello").reply == "Hi"
    assert collector.flushed() == []
    assert caplog.text.count("PostHog did not take some events") == 1
