"""One turn at a time, in one process or several, and what an idle conversation gives back."""

import pytest
from support import eventually, offline_sandboxes

from fleet_rlm.testing import say, use_tool

QUESTION = use_tool("ask_user", question="Well?")


def test_a_conversation_has_one_turn_at_a_time(chat_server):
    server = chat_server(QUESTION, say("First"), say("Second"))
    chat = server.chat()
    request = chat.park()
    assert server.chat(chat.session_id).ask("message", content="Me too")["code"] == "turn_running"
    chat.reply(request)
    assert [chat.events()[-1]["text"], chat.turn()[-1]["text"]] == ["First", "Second"]


def test_another_process_can_follow_a_turn_but_not_touch_it(database_url, chat_server):
    first = chat_server(QUESTION, say("First"), say("Third"), database_url=database_url)
    here = first.chat()
    request = here.park()
    there = chat_server(say("Second"), database_url=database_url).chat(here.session_id)
    refusals = [there.ask("message", content="Hi"), there.ask("cancel"), there.reply(request)]
    refusals += [there.command("list_documents"), there.request("DELETE").json()]
    assert {refusal["code"] for refusal in refusals} == {"running_elsewhere"}
    assert there.read()["turns"][0]["status"] == "running"
    there.send("resume", after=request["id"])
    here.reply(request)
    assert there.events() == here.events()
    there.turn("Said over there")
    here.turn()
    assert "Said over there" in first.lm.requests[-1]


def test_the_lease_is_renewed_and_its_loss_stops_the_turn(database_url, sql, chat_server):
    chat = chat_server(QUESTION, database_url=database_url, lease_seconds=0.4).chat()
    chat.park()
    ends = sql("SELECT lease_ends FROM conversations")
    eventually(lambda: sql("SELECT lease_ends FROM conversations") > ends)
    sql("UPDATE conversations SET lease = 'another'")
    assert chat.events()[-1]["payload"]["code"] == "save_failed"
    assert sql("SELECT revision, lease FROM conversations") == [(1, "another")]


@pytest.mark.parametrize("limit", [{"idle_seconds": 0.05}, {"max_open_conversations": 1}])
def test_an_idle_conversation_gives_its_sandbox_back_and_says_so(chat_server, limit):
    server = chat_server(use_tool("run_python", code="n = 1"), QUESTION, *[say("Hi")] * 4, **limit)
    chat, earlier = server.chat(), offline_sandboxes()
    request = chat.park("Remember me")
    sandbox = offline_sandboxes() - earlier
    assert sandbox
    chat.reply(request)
    chat.events()
    server.chat().turn()
    eventually(lambda: not any(process.is_running() for process in sandbox))
    warning = chat.turn()[0]
    assert warning["payload"] == {"code": "sandbox_released"} and "its variables went" in warning["text"]
    assert "Remember me" in server.lm.requests[-1]
    assert chat.turn()[0]["kind"] != "warning"


def test_one_user_cannot_push_out_anothers_sandbox(chat_server):
    server = chat_server(max_open_conversations=2)
    ann = server.chat().create()
    ann.command("run_python", code="n = 1")
    for _ in range(2):
        server.chat(user="bob").create().command("list_documents")
    eventually(lambda: len(server.app.state.services.conversations._live) == 2)
    assert ann.command("run_python", code="print(n)")["result"]["output"] == "1\n"
