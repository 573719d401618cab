"""Questions and approvals."""

import pytest

from fleet_rlm.testing import say, use_tool


@pytest.mark.parametrize("approved", [True, False])
def test_a_risky_command_waits_and_obeys(chat_server, approved):
    chat = chat_server(use_tool("run_command", command="rm -rf work"), say("Done")).chat().create()
    chat.command("write_file", path="work/file", content="text")
    request = chat.park()
    assert request["payload"]["args"] == {"command": "rm -rf work"}
    assert chat.reply(request, approved)["result"] is True
    assert chat.events()[0]["payload"]["approved"] is approved
    assert chat.command("read_file", path="work/file")["type"] == ("error" if approved else "command_result")


def test_an_answer_counts_once_and_only_when_it_is_well_formed(chat_server):
    server = chat_server(use_tool("ask_user", question="Which colour?"), say("Noted"))
    chat = server.chat()
    request = chat.park()
    assert chat.reply(request, "yes")["code"] == "invalid_request"
    assert chat.reply({"id": f"{chat.turn_id}.999"})["code"] == "not_waiting"
    assert server.chat().create().reply(request)["code"] == "not_waiting"
    chat.reply(request, answer="Ultramarine")
    assert chat.reply(request, False)["code"] == "not_waiting"
    chat.events()
    assert "Ultramarine" in server.lm.requests[-1]
