"""PostHog over the life of the server."""

import sys

import pytest

from fleet_rlm.testing.scripted import say


def test_the_shutdown_sends_what_is_queued(collector, chat_server):
    server = chat_server(say("Hi"))
    (chat := server.chat()).turn()
    server.stop()
    assert [event["properties"]["$ai_trace_id"] for event in collector.events] == [chat.turn_id]


@pytest.mark.slow
def test_a_collector_that_hangs_holds_up_neither_a_turn_nor_the_shutdown(collector, chat_server):
    collector.answering.clear()
    server = chat_server(say("Hi"))
    assert server.chat().turn()[-1]["text"] == "Hi"
    server.stop()
    assert len(collector.requests) == 1  # It has not waited for the time-out, after which the client tries again.


def test_a_missing_extra_is_reported_at_the_start(collector, chat_server, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "posthog", None)
    server = chat_server(say("Hi"))
    assert 'pip install ".[posthog]"' in caplog.text
    assert server.chat().turn()[-1]["text"] == "Hi"
