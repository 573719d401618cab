"""A day's work in one conversation, on each database, handed from one server process to the next."""

import pytest
from support import step

from fleet_rlm.testing import say, use_tool

ODD = "żółw 🐢 100% 'a' \\ \0 end"
LOG = "start\nERROR disk full\n"


@pytest.mark.slow
def test_from_an_upload_to_its_deletion(database_url, sql, chat_server):
    first = chat_server(
        use_tool("run_python", code=f"print({ODD!r})\n_ = open(ARTIFACTS_PATH + '/count.txt', 'w').write('1')"),
        use_tool("ask_user", question=ODD),
        use_tool("edit_file", path="app.log", old="start", new="begin"),
        say(f'{ODD} app.log:2 "disk full"'),
        use_tool("run_command", command="rm -rf old"),
        database_url=database_url,
    )
    chat = first.chat().create()
    chat.request("PUT", "/uploads/app.log", content=LOG).raise_for_status()
    answered = chat.turn(ODD, until="hitl_request")
    chat.reply(answered[-1], answer=ODD)
    answered += chat.events()
    assert answered[-1]["text"].startswith(ODD)
    assert answered[-1]["payload"]["citations"][0]["quote_found"]
    artifact = f"/artifacts/{chat.turn_id}/count.txt"
    stopped = chat.turn("Tidy up", until="hitl_request")
    chat.ask("cancel")
    stopped += chat.events()

    second = chat_server(step("SUBMIT(open(CONTEXT_PATHS[0]).readline())"), database_url=database_url)
    moved = second.chat(chat.session_id)
    read = moved.turn("What is the first line now?", execution_mode="rlm_only")
    assert read[-1]["text"].strip() == "begin"
    assert "Tidy up" in second.lm.requests[0]

    turns = chat.read()["turns"]
    assert [turn["status"] for turn in turns] == ["done", "cancelled", "done"]
    assert [turn["events"] for turn in turns] == [answered, stopped, read]
    assert turns[0]["message"] == ODD
    assert moved.request("GET", artifact).text == "1"
    found = chat.http.get("/sessions", params={"q": "ŻÓŁW 🐢 100%"}).json()["sessions"]
    assert [summary["id"] for summary in found] == [chat.session_id]
    assert second.chat(chat.session_id, user="bob").request("GET").status_code == 404

    assert moved.request("DELETE").status_code == 204
    assert chat.ask("message", content="Still there?")["code"] == "not_found"
    assert [sql(f"SELECT * FROM {table}") for table in ("conversations", "turns", "events")] == [[], [], []]
    assert not [path for path in first.config.home.rglob("*") if path.name in ("app.log", "count.txt")]
