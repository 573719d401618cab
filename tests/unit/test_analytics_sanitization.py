"""What of a prompt and a reply reaches PostHog."""

import dspy
import pytest
from dspy import lm15

from fleet_rlm.observability.model_calls import TEXT_CHARACTERS, ModelCall
from fleet_rlm.observability.posthog_callback import PostHogCallback
from fleet_rlm.runs.redaction import Redactor
from fleet_rlm.testing.scripted import ScriptedLM, say

KEY = "sk-" + "A1b2" * 8


def test_no_text_is_sent_by_default(collector, make_agent):
    make_agent(say("private reply")).chat_turn("private question")
    assert len(collector.flushed()) == 1
    assert "private" not in str(collector.events)


def test_text_that_is_asked_for_is_redacted(collector, make_agent, monkeypatch):
    monkeypatch.setenv("POSTHOG_CAPTURE_CONTENT", "1")
    monkeypatch.setenv("DSPY_LM_API_KEY", "of-no-known-shape")
    make_agent(say(f"Try {KEY}")).chat_turn("Is of-no-known-shape right?")
    (event,) = collector.flushed()
    assert "Is [redacted] right?" in event["$ai_input"][-1]["content"]
    assert "Try [redacted]" in event["$ai_output_choices"][0]["content"]
    assert KEY not in str(event)


def test_a_key_across_the_cut_is_redacted_first(collector, monkeypatch):
    monkeypatch.setenv("POSTHOG_CAPTURE_CONTENT", "1")
    lm = ScriptedLM(["Hi", dspy.LMError(f"Bad {KEY}")])
    with dspy.context(callbacks=[PostHogCallback()]):
        lm("x" * (TEXT_CHARACTERS - 12) + f" {KEY} " + "y" * 50_000)
        with pytest.raises(dspy.LMError):
            lm("Hello")
    long, failed = collector.flushed()
    (message,) = long["$ai_input"]
    assert "x [redacted]" in message["content"]
    assert message["content"].endswith("characters cut]")
    assert len(message["content"]) < TEXT_CHARACTERS + 50
    assert "Bad [redacted]" in failed["$ai_error"]


def test_native_tool_calls_are_redacted_and_images_left_out():
    messages = [
        lm15.Message("user", (lm15.TextPart("See "), lm15.ImagePart(media_type="image/png", data="aGk="))),
        lm15.Message("assistant", (lm15.ToolCallPart("1", "log_in", {"password": "swordfish"}),)),
        lm15.Message("tool", (lm15.ToolResultPart("1", (lm15.TextPart(KEY),)),)),
    ]
    call = ModelCall("id", None, lm15.Request("model", tuple(messages)), None, 0)
    shown = [message["content"] for message in call.messages(Redactor())]
    assert shown == ["See [image]", "log_in({'password': '[redacted]'})", "[redacted]"]
