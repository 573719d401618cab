import asyncio
import json
import threading
from concurrent.futures import CancelledError

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet_rlm import RLMReActChatAgent
from fleet_rlm.runtime.agent.reply_stream import ReplyStream
from fleet_rlm.testing import ScriptedServer, say, use_tool

REPLY = 'It says "żółw 🙂"\nin C:\\logs, twice.'
ENDLESS = use_tool("run_python", code="kept = 1\nprint('started')\nwhile True: pass")


def test_the_reply_arrives_in_pieces_over_http(monkeypatch):
    with ScriptedServer([say(REPLY)]) as server, RLMReActChatAgent() as agent:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        events = list(agent.iter_chat_turn_stream("Go"))
    tokens = [event.text for event in events if event.kind == "assistant_token"]
    assert len(tokens) > 3
    assert "".join(tokens) == events[-1].text == REPLY
    assert events[-1].payload["usage"]["output_tokens"] > 0


@given(st.text(), st.integers(1, 9), st.booleans())
def test_the_reply_is_found_however_the_output_is_split(reply, size, ensure_ascii):
    output = json.dumps({"decoy": '"assistant_response": "no"', "assistant_response": reply}, ensure_ascii=ensure_ascii)
    stream = ReplyStream((pieces := []).append)
    for start in range(0, len(output), size):
        stream(output[start : start + size])
    assert "".join(pieces) == reply


def test_cancel_stops_the_cell_and_the_model_and_keeps_the_variables(make_agent):
    agent = make_agent(ENDLESS)
    for event in agent.iter_chat_turn_stream("Loop"):
        if event.kind == "cell_output":
            agent.cancel()
    assert (event.kind, len(agent.lm.requests)) == ("cancelled", 1)
    assert agent.execute_command("run_python", {"code": "kept"})["exit_code"] == 0
    assert "cancelled" in agent.conversation.turns[-1].reply


def test_cancel_does_not_wait_for_the_model(make_agent):
    asked, go_on = threading.Event(), threading.Event()
    running = make_agent(lambda prompt: (asked.set(), go_on.wait(20), say("Late."))[-1]).start_turn("Go")
    asked.wait(20)
    running.cancel()
    with pytest.raises(CancelledError):
        running.result()
    go_on.set()


def test_closing_the_stream_cancels_the_turn(make_agent):
    agent = make_agent(ENDLESS, say("Next."))
    stream = agent.iter_chat_turn_stream("Loop")
    next(event for event in stream if event.kind == "cell_output")
    stream.close()
    assert agent.chat_turn("Again").reply == "Next."


def test_cancelling_the_task_cancels_the_turn(make_agent):
    agent, started = make_agent(ENDLESS, say("Next.")), threading.Event()

    async def talk():
        turn = asyncio.create_task(
            agent.achat_turn("Loop", on_event=lambda e: e.kind == "cell_output" and started.set())
        )
        await asyncio.to_thread(started.wait, 20)
        turn.cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn
        return [event async for event in agent.aiter_chat_turn_stream("Again")]

    assert asyncio.run(talk())[-1].text == "Next."
