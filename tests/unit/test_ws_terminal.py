"""Exactly one event ends a turn, live, read or resumed."""

import dspy
import pytest

from fleet_rlm.testing import say, use_tool


@pytest.mark.parametrize(
    ("reply", "kind", "status"),
    [
        (say("Hi"), "final", "done"),
        (dspy.LMAuthError("refused"), "error", "error"),
        (use_tool("ask_user", question="Well?"), "cancelled", "cancelled"),
    ],
)
def test_one_event_ends_a_turn(chat_server, reply, kind, status):
    chat = chat_server(reply).chat()
    events = chat.turn(until="hitl_request")
    if kind == "cancelled":
        chat.ask("cancel")
        events += chat.events()
    (turn,) = chat.read()["turns"]
    assert (events[-1]["kind"], turn["status"], turn["events"]) == (kind, status, events)
    later = chat_server().chat(chat.session_id)
    later.send("resume", after=f"{chat.turn_id}.0")
    assert later.events() == events
