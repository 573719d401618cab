"""Files that a turn made."""

from fleet_rlm.testing import say, use_tool

PAGE = "<script>alert(1)</script>"
WRITE = f"import os\nos.mkdir(f'{{ARTIFACTS_PATH}}/out')\nopen(f'{{ARTIFACTS_PATH}}/out/ż.html', 'w').write({PAGE!r})"


def test_an_artifact_is_an_inert_download_from_the_moment_it_is_made(chat_server):
    chat = chat_server(use_tool("run_python", code=WRITE), use_tool("ask_user", question="Well?")).chat()
    chat.park()
    path = f"/artifacts/{chat.turn_id}/out/ż.html"
    response = chat.request("GET", path)
    assert response.text == PAGE
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"].startswith("attachment;")
    assert response.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in response.headers["content-security-policy"]
    chat.ask("cancel")
    chat.events()
    later = chat_server().chat(chat.session_id)
    assert later.read()["artifacts"] == [{"turn_id": chat.turn_id, "name": "out/ż.html", "size_bytes": len(PAGE)}]
    assert later.request("GET", path).text == PAGE


def test_only_the_conversations_own_artifacts_can_be_named(chat_server):
    server = chat_server(use_tool("run_python", code=WRITE), say("Made"))
    chat = server.chat()
    chat.turn()
    database = str(server.config.home / "conversations.db")
    for name in f"%2e%2e/{chat.turn_id}.jsonl", database, "out", "a%00", "x" * 5000:
        assert chat.request("GET", f"/artifacts/{chat.turn_id}/{name}").json()["code"] == "not_found"
    assert chat.request("GET", f"/artifacts/%2e/{chat.turn_id}.jsonl").status_code == 404
    assert chat.create().request("GET", f"/artifacts/{chat.turn_id}/out/ż.html").status_code == 404
