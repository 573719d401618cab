"""Cancelling, and the limits on what runs at once."""

from fleet_rlm.testing import say, use_tool

FOREVER = "import time\nprint('going', flush=True)\ntime.sleep(600)"


def test_cancel_stops_a_cell_and_the_conversation_goes_on(chat_server):
    server = chat_server(use_tool("run_python", code=FOREVER), say("Next"))
    chat = server.chat()
    chat.turn(until="cell_output")
    assert server.chat(chat.session_id).ask("cancel")["result"] is True
    assert chat.events()[-1]["kind"] == "cancelled"
    assert chat.ask("cancel")["code"] == "not_running"
    assert chat.turn()[-1]["text"] == "Next"
    assert [turn["status"] for turn in chat.read()["turns"]] == ["cancelled", "done"]


def test_a_cancel_right_behind_a_command_stops_it(chat_server):
    chat = chat_server().chat().create()
    chat.send("command", command="run_python", args={"code": FOREVER})
    chat.send("cancel")
    assert chat.receive("error")["message"] == "Cancelled."


def test_too_many_turns_are_refused_for_the_user_and_for_the_server(chat_server):
    server = chat_server(lambda _: use_tool("ask_user", question="Well?"), max_turns_per_user=1, max_turns=2)
    ann, again = server.chat(), server.chat().create()
    ann.park()
    assert again.ask("message", content="Hi")["code"] == again.command("list_documents")["code"] == "too_many_turns"
    server.chat(user="bob").park()
    assert server.chat(user="cy").ask("message", content="Hi")["code"] == "too_many_turns"
    ann.ask("cancel")
    ann.events()
    again.park()
