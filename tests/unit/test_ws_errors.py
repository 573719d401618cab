"""Failures of the model, the database and the server itself."""

import dspy

from fleet_rlm.errors import ConfigurationError
from fleet_rlm.server.conversations.files import ConversationFiles
from fleet_rlm.server.conversations.live import LiveConversation
from fleet_rlm.server.conversations.service import Conversations
from fleet_rlm.testing import say


def test_a_failing_model_ends_only_its_turn(chat_server):
    chat = chat_server(dspy.LMAuthError("refused"), say("Back")).chat()
    last = chat.turn()[-1]
    assert (last["kind"], last["payload"]["code"]) == ("error", "ModelError")
    assert chat.turn()[-1]["text"] == "Back"


def test_the_server_outlasts_a_failing_database(database_url, sql, chat_server):
    server = chat_server(say("Back"), database_url=database_url)
    chat, ready = server.chat().create(), f"http://127.0.0.1:{server.port}/ready"
    sql("ALTER TABLE conversations RENAME TO away")
    assert chat.ask("message", content="Hi")["code"] == chat.request("GET").json()["code"] == "storage_unavailable"
    assert chat.http.get(ready).status_code == 503
    sql("ALTER TABLE away RENAME TO conversations")
    assert chat.turn()[-1]["text"] == "Back"
    assert chat.http.get(ready).status_code == 200


def test_a_fault_of_the_server_is_logged_and_not_shown(chat_server, monkeypatch, caplog):
    monkeypatch.setattr(Conversations, "cancel", lambda *_: {}["a private detail"])
    chat = chat_server(say("Hi")).chat().create()
    error = chat.ask("cancel")
    assert error["code"] == "internal_error" and "private" not in error["message"]
    assert "a private detail" in caplog.text
    assert chat.turn()[-1]["kind"] == "final"


def test_each_waiting_command_is_told_why_no_agent_could_be_made(chat_server, monkeypatch):
    def refuse(*_):
        raise ConfigurationError("A setting is bad.")

    monkeypatch.setattr(LiveConversation, "_take_up", refuse)
    chat = chat_server().chat().create()
    for _ in range(3):
        chat.send("command", command="list_documents")
    assert [chat.receive("error")["code"] for _ in range(3)] == ["bad_configuration"] * 3


def test_a_fault_while_saving_still_ends_the_turn(chat_server, monkeypatch, caplog):
    monkeypatch.setattr(ConversationFiles, "artifacts", lambda *_: {}["a private detail"])
    last = chat_server(say("Hi")).chat().turn()[-1]
    assert (last["payload"]["code"], last["payload"]["reply"]) == ("save_failed", "Hi")
    assert "private" not in last["text"] and "a private detail" in caplog.text
