"""A conversation on the model that the settings name, which speaks each vendor's API."""

import json
from contextlib import ExitStack

import dspy
import pytest
from support import refusal

from fleet_rlm.testing import ScriptedServer, rate_limit, say, use_tool

pytestmark = pytest.mark.slow

MODELS = {"chat": "gpt-4.1", "responses": "gpt-5.6", "anthropic": "claude-opus-5-5", "gemini": "gemini-3.5-flash"}
REPLY = 'It is "1234", żółw 🐢.\nOn a second line.'


@pytest.fixture(params=MODELS)
def vendor(request, monkeypatch):
    """It is as strict as the real one about calls without results, ids and signatures."""
    monkeypatch.setattr(dspy, "cache", dspy.clients.cache.Cache(False, False, None))
    with ExitStack() as stack:

        def start(replies):
            server = stack.enter_context(ScriptedServer(replies, api=request.param, model=MODELS[request.param]))
            for name, value in server.environment.items():
                monkeypatch.setenv(name, value)
            return server

        yield start


def together(*replies):
    calls = [call for reply in replies for call in reply["tool_calls"]["tool_calls"]]
    return replies[0] | {"tool_calls": {"tool_calls": calls}}


def texts(events, kind):
    return [event["text"] for event in events if event["kind"] == kind]


def test_native_calls_and_a_streamed_reply_through_a_denial_a_stop_and_a_restart(vendor, chat_server):
    double, remove = use_tool("run_python", code="print(2 * 617)"), use_tool("run_command", command="rm -rf c")
    model = vendor(
        [
            *(together(double, remove), rate_limit(0), say(REPLY)),
            together(use_tool("ask_user", question="Which?"), double),
            *(double, refusal(401, "Invalid key.")),
            say("Still here."),
            say("And here."),
        ]
    )
    server = chat_server(lm=None)
    chat = server.chat()
    events = chat.turn("Double 617", until="hitl_request")
    chat.reply(events[-1], approved=False)
    events += chat.events()
    pieces = texts(events, "assistant_token")
    assert "".join(pieces) == events[-1]["text"] == REPLY
    assert len(pieces) > 1
    assert texts(events, "tool_call") == ["run_python", "run_command"]
    assert texts(events, "reasoning_step")[0] == "I will use run_python."
    assert "1234" in model.requests[1]
    assert events[-1]["payload"]["usage"]["output_tokens"] > 0

    chat.park()
    chat.ask("cancel")
    assert chat.events()[-1]["kind"] == "cancelled"
    assert "DSPY_LLM_API_KEY" in chat.turn()[-1]["text"]
    assert chat.turn()[-1]["text"] == "Still here."
    server.stop()
    assert chat_server(lm=None).chat(chat.session_id).turn()[-1]["text"] == "And here."
    assert "Double 617" in model.requests[-1]

    assert len(model.received) == len(model.requests), "the vendor refused a request"
    for request in model.received:
        assert "run_python" in json.dumps(request.body["tools"])
        assert request.body.get("stream") or "stream" in request.path
