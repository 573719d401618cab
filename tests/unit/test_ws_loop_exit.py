"""When the socket or the server goes away."""

import threading

from support import eventually, offline_sandboxes

from fleet_rlm.testing import say, use_tool


def test_a_turn_ends_and_is_saved_with_nobody_connected(chat_server):
    gone = threading.Event()
    chat = chat_server(lambda _: gone.wait() and say("Alone")).chat()
    chat.start()
    chat.socket.close()
    gone.set()
    eventually(lambda: chat.read()["turns"][0]["status"] == "done")
    assert chat.read()["turns"][0]["events"][-1]["text"] == "Alone"


def test_a_server_that_stops_saves_the_turn_as_interrupted_and_keeps_no_sandbox(chat_server):
    earlier = offline_sandboxes()
    server = chat_server(use_tool("run_python", code="n = 1"), use_tool("ask_user", question="Well?"))
    chat = server.chat()
    chat.park()
    assert offline_sandboxes() - earlier
    server.stop()
    assert not offline_sandboxes() - earlier
    chat = chat_server().chat(chat.session_id)
    assert chat.read()["turns"][0]["status"] == "interrupted"
    assert "its variables went" in chat.command("list_documents")["warnings"][0]
