from fleet_rlm.testing import say, use_tool


def test_a_command_shares_the_sandbox_of_the_turns(chat_server):
    server = chat_server(use_tool("run_python", code="n = 41"), say("Set"))
    chat = server.chat()
    chat.turn()
    assert chat.ask("command", command="run_python", args={"code": "print(n + 1)"}, request_id="r") == {
        "type": "command_result",
        "request_id": "r",
        "session_id": chat.session_id,
        "command": "run_python",
        "result": {"exit_code": 0, "output": "42\n"},
        "warnings": [],
    }
    assert len(server.lm.requests) == 2


def test_a_command_works_during_a_turn_and_both_are_saved(chat_server):
    chat = chat_server(use_tool("ask_user", question="Well?"), say("Fine")).chat()
    request = chat.park("First")
    assert chat.command("core_memory_append", block="human", text="likes tea")["type"] == "command_result"
    chat.reply(request)
    assert chat.events()[-1]["kind"] == "final"
    later = chat_server(say("Yes"))
    later.chat(chat.session_id).turn()
    assert "likes tea" in later.lm.requests[0] and "First" in later.lm.requests[0]


def test_an_unknown_or_failing_command_is_an_error(chat_server):
    chat = chat_server().chat().create()
    unknown, failed = chat.command("run_pyton"), chat.command("core_memory_append", block="nowhere", text="x")
    assert (unknown["code"], failed["code"]) == ("command_failed", "command_failed")
    assert "Did you mean run_python" in unknown["message"]


def test_load_document_reads_only_what_is_offered(chat_server, tmp_path):
    (offered := tmp_path / "offered").mkdir()
    (offered / "open.txt").write_text("open")
    (secret := tmp_path / "secret.txt").write_text("secret")
    (offered / "link").symlink_to(secret)
    server = chat_server(roots=[offered])
    server.chat(user="bob").create().request("PUT", "/uploads/bobs.txt", content=b"private")
    (bobs,) = server.config.home.rglob("bobs.txt")
    chat = server.chat().create()
    for source in secret, offered / ".." / "secret.txt", offered / "link", bobs:
        assert "outside the folders" in chat.command("load_document", source=str(source))["message"]
    assert chat.command("load_document", source="open.txt")["type"] == "command_result"
    assert "open" in str(chat.command("read_file", path="open.txt")["result"])


def test_a_refusal_does_not_say_where_uploads_are_kept(chat_server):
    chat = chat_server().chat().create()
    chat.request("PUT", "/uploads/a", content=b"a")
    assert chat.command("load_document", source="x" * 300, alias="b")["message"].startswith("There is no file")


def test_half_a_character_in_core_memory_does_not_damage_the_conversation(chat_server):
    server = chat_server(say("Hi"))
    chat = server.chat().create()
    chat.command("core_memory_append", block="human", text="likes \ud83d")
    chat.turn()
    assert "likes ?" in server.lm.requests[0]
