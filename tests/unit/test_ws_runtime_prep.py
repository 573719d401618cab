"""What a conversation's agent is given."""

import dspy
from dspy.clients.base_lm import GLOBAL_HISTORY

from fleet_rlm.runs.budget import Budget
from fleet_rlm.testing import say, use_tool


def test_without_a_model_a_message_is_refused_and_tools_work(chat_server):
    chat = chat_server(lm=None).chat().create()
    error = chat.ask("message", content="Hi")
    assert error["code"] == "not_configured" and "DSPY_LM_MODEL" in error["message"]
    assert chat.command("core_memory_append", block="human", text="Ann")["type"] == "command_result"


def test_the_servers_budget_holds(chat_server):
    chat = chat_server(use_tool("list_documents"), {"assistant_response": "So far"}, budget=Budget(max_calls=2)).chat()
    assert chat.turn()[-1]["payload"]["stopped_by"]


def test_dspy_keeps_nobodys_prompts(chat_server):
    server = chat_server(use_tool("run_python", code="llm_query('Hi')"), "Hello", say("Done"))
    before = list(GLOBAL_HISTORY), list(dspy.settings.trace)
    assert server.chat().turn()[-1]["payload"]["usage"]["calls"] == 3
    assert before == (GLOBAL_HISTORY, dspy.settings.trace)
    assert not server.lm.history


def test_a_prompt_that_cannot_be_built_does_not_hold_up_other_turns(chat_server, monkeypatch):
    server = chat_server(say("Fine"))
    with monkeypatch.context() as patch:
        patch.setattr(dspy.XMLAdapter, "format_user_message_content", lambda *_, **__: 1 / 0)
        assert server.chat().turn()[-1]["kind"] == "error"
    assert server.chat().turn()[-1]["text"] == "Fine"


def test_the_volume_is_the_users_own(chat_server):
    server = chat_server()
    assert "result" in server.chat().create().command("write_memory", path="note.md", content="Ann's")
    assert "Ann's" in str(server.chat().create().command("read_memory", path="note.md")["result"])
    assert server.chat(user="bob").create().command("read_memory", path="note.md")["code"] == "command_failed"
